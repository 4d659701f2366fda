"""What the commands say: results on standard output, and progress and notes on standard error."""

import shutil
import sys
import time
from collections.abc import Iterable

_CLEAR_LINE = "\r\x1b[K"
_BAR_WIDTH = 24
_MAX_PADDING = 40  # a longer name sticks out, so that one cannot widen every line


def one_line(text: str) -> str:
    """Names from files and models stay text: they cannot start a line or move the cursor."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def printable(text: str) -> str:
    """With escapes for what the encoding of standard output lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def note(text: str) -> None:
    print(_CLEAR_LINE * sys.stderr.isatty() + one_line(text), file=sys.stderr, flush=True)


def print_table(rows: Iterable[tuple[str, object]]) -> None:
    named = [(one_line(name), one_line(str(value))) for name, value in rows]
    width = max((len(name) for name, _ in named if len(name) <= _MAX_PADDING), default=0)
    for name, value in named:
        print(printable(f"{name:{width}}  {value}"))


class ProgressBar:
    """Drawn only on a terminal."""

    def __init__(self) -> None:
        self._shown = sys.stderr.isatty()
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def show(self, title: str, share: float, rows: int | None) -> None:
        if self._shown:
            bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
            line = f"{title} [{bar}] {share:4.0%}"
            if rows is not None:
                line += f"  {rows:,} rows  {rows / max(self.seconds, 1e-9):,.0f} a second"
            print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
