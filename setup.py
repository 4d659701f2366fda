"""Builds the extension modules. Everything else about the package is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# PYFMRT_CHECKED=1 builds with Cython's bounds checks, AddressSanitizer and UBSan, for tools/sanitize.
CHECKED = os.environ.get("PYFMRT_CHECKED") == "1"
# UBSan traps, and ASan reports the trap: beside ASan, GCC's UBSan cannot send its own reports to a file.
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"] * CHECKED
# Without contraction, a product is fused only where the source asks for it.
FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-plt", "-DNDEBUG"]
if CHECKED:
    FLAGS += ["-O1", "-g1", "-fno-wrapv", *SANITIZERS]  # Python's -fwrapv would hide signed overflow
else:
    # Hot loops are unrolled for constant arguments, which needs `cdef inline` to be more than a hint.
    FLAGS += ["-O3", "-g0", "-DCYTHON_INLINE=inline __attribute__((always_inline))"]
# PYFMRT_QUICK=1 optimises only the kernels fully, for builds that check compatibility and not speed.
QUICK = ["-O1"] if os.environ.get("PYFMRT_QUICK") == "1" else []
# Cython's own helpers are compiled once. A copy in each module would make the build half as long again.
HELPERS = "pyfmrt._cython_helpers"
LIBRARY = Path("pyfmrt/capi")  # holds no module: tools/build_lib.py builds it
JOBS = int(os.environ.get("PYFMRT_JOBS") or os.cpu_count() or 1)
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "annotation_typing": False,
}
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith(("x86_64", "amd64")):  # the target, which a cross build sets apart from the host
    INSTRUCTION_SETS["avx2"] = ["-DPYFMRT_AVX2", "-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-DPYFMRT_AVX512", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512vl"]


def extension(name: str, source: Path, flags: list[str]) -> Extension:
    return Extension(
        name,
        [str(source)],
        include_dirs=["pyfmrt"],
        depends=[str(header) for header in Path("pyfmrt").rglob("*.h") if header.parent != LIBRARY],
        extra_compile_args=FLAGS + flags,
        extra_link_args=SANITIZERS,
    )


def translated(extensions: list[Extension], folder: str) -> list[Extension]:
    return list(
        cythonize(
            extensions,
            build_dir=f"build/{'checked' if CHECKED else 'c'}/{folder}",
            compiler_directives=DIRECTIVES,
            shared_utility_qualified_name=HELPERS,
            nthreads=JOBS if JOBS > 1 else 0,
        )
    )


def modules() -> list[Extension]:
    kernels = Path("pyfmrt/_kernels.pyx")
    sources = {".".join(path.with_suffix("").parts): path for path in sorted(Path("pyfmrt").rglob("*.pyx"))}
    sources = {name: source for name, source in sources.items() if source != kernels and source.parent != LIBRARY}
    common = [extension(name, source, QUICK) for name, source in sources.items()]
    found = translated([extension(HELPERS, Path("pyfmrt/_cython_helpers.c"), QUICK), *common], "common")
    for name, flags in INSTRUCTION_SETS.items():
        found += translated([extension(f"pyfmrt._kernels_{name}", kernels, flags)], name)
    return found


if __name__ == "__main__":  # Cython's worker processes may import this file
    # The Makefile's editable install leaves the modules to `build_ext`, which compiles only what has changed.
    setup(
        ext_modules=[] if os.environ.get("PYFMRT_NO_MODULES") else modules(), options={"build_ext": {"parallel": JOBS}}
    )
