#!/usr/bin/env python3
"""Builds libpyfmrt, with the directives and flags of the package's own build. `make lib` runs it."""

import argparse
import os
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from Cython.Build import cythonize

ROOT = Path(__file__).resolve().parents[1]
SOURCES = Path("pyfmrt/capi")
TRANSLATED = Path("build/capi")
SONAME = "libpyfmrt.so.0"
VARIANTS = {
    "release": [],
    "address": ["-O1", "-g1", "-fno-wrapv", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O1", "-g1", "-fsanitize=thread"],
    # An optimiser folds a variable that nothing sets into its uses. Here it stays, for a test to find.
    "unoptimised": ["-O0", "-UCYTHON_INLINE", "-ffunction-sections", "-fdata-sections"],
}
PKG_CONFIG = """prefix=${{pcfiledir}}/../..

Name: pyfmrt
Description: Scores factorization machines
Version: {version}
Cflags: -I${{prefix}}/include
Libs: -L${{prefix}}/lib -lpyfmrt
Libs.private: -lm -pthread
"""


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def is_stale(target: Path, sources: Iterable[Path]) -> bool:
    return not target.exists() or any(source.stat().st_mtime > target.stat().st_mtime for source in sources)


def build(variant: str) -> None:
    setup = runpy.run_path("setup.py")
    compiler, objects = shlex.split(os.environ.get("CC", "cc")), TRANSLATED / variant
    flags = ["-fPIC", "-fwrapv", "-w", *setup["FLAGS"], *VARIANTS[variant], "-include", SOURCES / "_prelude.h"]
    flags += ["-Ipyfmrt", f"-I{sysconfig.get_path('include')}"]
    sets = setup["INSTRUCTION_SETS"]
    if variant in ("thread", "unoptimised"):  # what these look for is the same in every instruction set
        sets, flags = {"baseline": []}, [*flags, "-Dlist_avx2=list_baseline", "-Dlist_avx512=list_baseline"]
    cythonize(  # type: ignore[no-untyped-call]
        [str(source) for source in sorted(SOURCES.glob("*.pyx"))],
        build_dir=str(TRANSLATED),
        compiler_directives=setup["DIRECTIVES"],
        include_path=[".", "pyfmrt"],
        quiet=True,
    )
    units: list[tuple[str, str, str, list[str]]] = [("library", "_library.c", "pyfmrt_*", [])]
    units += [(name, "_scoring_kernels.c", "list_*", [*sets[name], f"-DLIST_KERNELS=list_{name}"]) for name in sets]

    def compiled(name: str, source: str, exported: str, own_flags: list[str]) -> Path:
        target, translated = objects / f"{name}.o", TRANSLATED / SOURCES / source
        if is_stale(target, [translated, Path(__file__), Path("setup.py"), *Path("pyfmrt").rglob("*.h")]):
            run(*compiler, *flags, *own_flags, "-c", translated, "-o", target.with_suffix(".tmp"))
            run("objcopy", "--wildcard", "--keep-global-symbol", exported, target.with_suffix(".tmp"), target)
        return target

    objects.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(setup["JOBS"]) as pool:
        parts = list(pool.map(compiled, *zip(*units, strict=True)))
    out = Path("build/libpyfmrt" if variant == "release" else f"build/libpyfmrt-{variant}")
    lib, whole = out / "lib", objects / "pyfmrt.o"
    if not is_stale(lib / "pkgconfig/pyfmrt.pc", parts):
        return
    shutil.rmtree(out, ignore_errors=True)
    for folder in (out / "include", lib / "pkgconfig"):
        folder.mkdir(parents=True)
    shutil.copy(SOURCES / "pyfmrt.h", out / "include")
    # One object, so that the static library too shows a host no other name.
    run("ld", "-r", *parts, "-o", whole)
    run("objcopy", "--wildcard", "--keep-global-symbol", "pyfmrt_*", whole)
    run("ar", "rcs", lib / "libpyfmrt.a", whole)
    if variant in ("release", "unoptimised"):  # a sanitizer's runtime comes with the program
        options = f"-Wl,--no-undefined,--gc-sections,--as-needed,-soname,{SONAME}"
        run(*compiler, "-shared", options, whole, "-lm", "-pthread", "-o", lib / SONAME)
        (lib / "libpyfmrt.so").symlink_to(SONAME)
    (lib / "pkgconfig/pyfmrt.pc").write_text(PKG_CONFIG.format(version=version("pyfmrt")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"of {', '.join(VARIANTS)}; by default release")
    wanted = parser.parse_args().variants or ["release"]
    if unknown := set(wanted) - set(VARIANTS):
        parser.error(f"no such variant: {', '.join(sorted(unknown))}")
    os.chdir(ROOT)
    for name in wanted:
        build(name)
