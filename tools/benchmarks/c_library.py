"""A row and an auction through libpyfmrt, from C, Go and Java. It needs `make test-lib` to have run.

libffm joins in if `ffm-train` is on the path, in the folder where it was built.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report
from benchmarks.workloads import Workload, criteo

DRIVERS = Path(__file__).with_name("drivers")
ROOT = DRIVERS.parents[2]
BUILT = ROOT / "build" / "libpyfmrt"
TOOLCHAINS = Path(os.environ.get("TOOLCHAINS", ROOT / ".venv" / "toolchains"))
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{TOOLCHAINS / 'bin'}{os.pathsep}{os.environ['PATH']}",
    "PKG_CONFIG_PATH": str(BUILT / "lib" / "pkgconfig"),
    "LD_LIBRARY_PATH": str(BUILT / "lib"),
    "CGO_ENABLED": "1",
    "CC": os.environ.get("CC", "cc"),
}
Command = list[object]


def _output(folder: Path, *command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, env=ENVIRONMENT, cwd=folder)


def programs(workload: Workload, folder: Path, release: Path | None) -> dict[str, Command]:
    """Each prints the µs of a row in its fastest pass, and ours also those of an auction."""
    rows, model = workload.write_csv(folder / "rows.csv"), folder / "int8.fmrt"
    workload.trained().freeze("int8").save(model)
    _output(folder, "cc", "-O2", f"-I{BUILT}/include", DRIVERS / "score.c", f"-L{BUILT}/lib", "-lpyfmrt", "-o", "c")
    found: dict[str, Command] = {"C, int8": [folder / "c", model, rows]}
    if (jar := ROOT / "build" / "java" / "pyfmrt.jar").exists():
        _output(ROOT / "bindings" / "go", "go", "build", "-o", folder / "go", DRIVERS / "score.go")
        _output(folder, "javac", "-Xlint:all", "-Werror", "-cp", jar, "-d", folder, DRIVERS / "Score.java")
        found["Go, int8"] = [folder / "go", model, rows]
        found["Java, int8"] = ["java", "--enable-native-access=ALL-UNNAMED", "-cp", f"{jar}:.", "Score", model, rows]
    found["Python dict, int8"] = [sys.executable, DRIVERS / "score.py", model, rows]
    if release is not None:
        binned = [name for name, kind in workload.fields.items() if kind == "binned"]
        found["first release, float32"] = [release, DRIVERS / "score.py", folder / "first.fmrt", rows, *binned]
    if trainer := shutil.which("ffm-train"):
        built, numbered = Path(trainer).resolve().parent, workload.write_libffm(folder / "rows.ffm")
        _output(folder, trainer, "-k", 4, "-t", 1, numbered, "libffm.model")
        objects = built / "ffm.o", built / "timer.o"
        _output(folder, "c++", "-O2", "-fopenmp", f"-I{built}", DRIVERS / "libffm.cpp", *objects, "-o", "libffm")
        found["libffm, parsed ids"] = [folder / "libffm", "libffm.model", numbered]
    return found


def measure(report: Report, commands: dict[str, Command], title: str) -> None:
    """The programs take turns, so drift falls on all alike."""
    turns = [
        {name: list(map(float, _output(report.folder, *command).split())) for name, command in commands.items()}
        for _ in range(report.size(3, 1))
    ]
    best = {name: list(map(min, zip(*(turn[name] for turn in turns), strict=True))) for name in commands}
    table = [
        [name, f"{row:.2f}", f"{row / best['C, int8'][0]:.1f}", f"{auction[0]:.1f}" if auction else ""]
        for name, (row, *auction) in best.items()
    ]
    report.table(title, ["caller", "a row", "times C's", "an auction of 500"], table)


def run(report: Report) -> None:
    if not BUILT.exists():
        report.note("The C library is left out: it needs `make lib`.")
        return
    workload = criteo(report)
    measure(
        report, programs(workload, report.folder, report.release), f"In µs: {len(workload.rows):,} {workload.title}"
    )
