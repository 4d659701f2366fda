import os

# These tests need the library in several builds. `make test-lib` makes them, and sets this.
collect_ignore_glob = [] if os.environ.get("PYFMRT_TEST_LIB") else ["test_*.py"]
