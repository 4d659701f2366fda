"""What a section of the benchmark is given, and where its results go."""

import importlib.util
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Report:
    folder: Path  # for scratch files, and removed after the run
    data: Path | None  # the folder of real data, if there is one
    charts: Path | None  # where to draw, if charts are wanted
    quick: bool  # small sizes, which show only that the benchmark runs
    release: Path | None = None  # a Python that has the first release installed

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def note(self, text: str) -> None:
        print(f"{text}\n", flush=True)

    def has(self, subject: str, *modules: str) -> bool:
        """Whether the modules are installed. If not, it says so."""
        if absent := [module for module in modules if importlib.util.find_spec(module) is None]:
            self.note(f"{subject} is left out: it needs {' and '.join(absent)}.")
        return not absent

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Prints Markdown, as the docs hold it."""
        lines = [header, ["---"] * len(header), *rows]
        self.note(f"### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))

    def curves(
        self,
        name: str,
        title: str,
        units: tuple[str, str],
        points: Sequence[float],
        curves: Mapping[str, Sequence[float]],
        levels: Mapping[str, float],
    ) -> None:
        """Curves over a logarithmic axis, and level lines to judge them by."""
        if self.charts is None:
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for (label, level), style in zip(levels.items(), itertools.cycle(("--", ":"))):
            axes.axhline(level, color="tab:gray", linestyle=style, label=label)
        for label, values in curves.items():
            axes.semilogx(points, values, "o-", label=label)
        axes.set_xticks(points, [f"{point:g}" for point in points])
        axes.minorticks_off()
        axes.set(title=title, xlabel=units[0], ylabel=units[1])
        axes.legend(loc="lower right")
        figure.savefig(self.charts / f"{name}.png", dpi=100)
