"""What a section of the benchmark is given, and where its results go."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Report:
    folder: Path  # for scratch files, and removed after the run
    data: Path | None  # the folder of real data, if there is one
    charts: Path | None  # where to draw, if charts are wanted
    quick: bool  # small sizes, which show only that the benchmark runs

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def note(self, text: str) -> None:
        print(f"{text}\n", flush=True)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Prints Markdown, as the docs hold it."""
        lines = [header, ["---"] * len(header), *rows]
        self.note(f"### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))
