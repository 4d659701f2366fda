"""Builds the extension modules. Everything else about the package is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# PYFMRT_CHECKED=1 builds with Cython's bounds checks, AddressSanitizer and UBSan.
CHECKED = os.environ.get("PYFMRT_CHECKED") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined"] if CHECKED else []
# Without contraction, a product is fused only where the source asks for it.
FLAGS = ["-O1" if CHECKED else "-O3", "-g1" if CHECKED else "-g0", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-fno-plt", "-DNDEBUG", *SANITIZERS]
# Hot loops are unrolled for constant arguments, which needs `cdef inline` to be more than a hint.
FLAGS += ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]
# PYFMRT_QUICK=1 optimises only the kernels fully, for builds that check compatibility and not speed.
QUICK = ["-O1"] if os.environ.get("PYFMRT_QUICK") == "1" else []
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
        depends=[str(header) for header in Path("pyfmrt").glob("*.h")],
        extra_compile_args=FLAGS + flags,
        extra_link_args=SANITIZERS,
    )


def translated(extensions: list[Extension], folder: str) -> list[Extension]:
    build_dir = f"build/{'checked' if CHECKED else 'c'}/{folder}"
    return list(cythonize(extensions, build_dir=build_dir, compiler_directives=DIRECTIVES))


kernels = Path("pyfmrt/_kernels.pyx")
modules = translated(
    [
        extension(".".join(source.with_suffix("").parts), source, QUICK)
        for source in sorted(Path("pyfmrt").rglob("*.pyx"))
        if source != kernels
    ],
    "common",
)
for name, flags in INSTRUCTION_SETS.items():
    modules += translated([extension(f"pyfmrt._kernels_{name}", kernels, flags)], name)

setup(ext_modules=modules, options={"build_ext": {"parallel": os.cpu_count()}})
