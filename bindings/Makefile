# Lints and tests the Go and Java packages. `make test-lib`, in the folder above, builds the library first.
BUILD := $(abspath ../build)
LIB := $(BUILD)/libpyfmrt/lib
MODELS := $(abspath ../models)
TOOLCHAINS ?= $(abspath ../.venv/toolchains)
CLASSES := $(BUILD)/java/classes
JAVAC := javac --release 22 -Xlint:all -Werror
JAVA := java --enable-native-access=ALL-UNNAMED -cp $(BUILD)/java/pyfmrt.jar:$(CLASSES)/tests
WITH_TOOLS := export PATH="$(TOOLCHAINS)/bin:$$PATH" &&
export PKG_CONFIG_PATH := $(LIB)/pkgconfig
export LD_LIBRARY_PATH := $(LIB)
export CGO_ENABLED := 1
export CC

.PHONY: test toolchains test-go jar test-java

test: test-go test-java

# From conda-forge, unless the machine has Go, pkg-config, cppcheck and a JDK from 22 on.
toolchains:
	$(WITH_TOOLS) { go version && pkg-config --version && cppcheck --version && javac --release 22 -version; } > /dev/null 2>&1 \
		|| micromamba create --yes --quiet --prefix $(TOOLCHAINS) --channel conda-forge go-nocgo pkg-config cppcheck 'openjdk>=22'

test-go: toolchains
	$(WITH_TOOLS) unformatted=$$(gofmt -d go ../tools/benchmarks) && test -z "$$unformatted" || { echo "$$unformatted"; false; }
	$(WITH_TOOLS) cd go && go vet ./... && go test -count=1 . && go build -o $(BUILD)/go/example ./example

jar: toolchains
	$(WITH_TOOLS) $(JAVAC) -d $(CLASSES)/main java/src/pyfmrt/*.java
	$(WITH_TOOLS) jar --create --file $(BUILD)/java/pyfmrt.jar -C $(CLASSES)/main .

test-java: jar
	$(WITH_TOOLS) $(JAVAC) -cp $(BUILD)/java/pyfmrt.jar -d $(CLASSES)/tests java/test/*.java java/example/*.java
	rm -rf $(BUILD)/java/feed && mkdir $(BUILD)/java/feed
	$(WITH_TOOLS) $(JAVA) ModelTest $(MODELS) $(BUILD)/java/feed
