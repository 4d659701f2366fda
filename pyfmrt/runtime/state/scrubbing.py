"""Takes a forgotten token out of the outcome log's lines. Each keeps its length, since the state holds their places."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pyfmrt.runtime import system
from pyfmrt.runtime.state.erasures import Erasures
from pyfmrt.runtime.wire import records
from pyfmrt.schema import Schema

OWN_PART = re.compile(rb'\{"label":[^,]*(,.*?,"_version":\w+)')  # of a line. A quote inside an id has a backslash
_SPELT_MANY_WAYS = re.compile(r"true|false|\d{4}-\d\d-\d\d.*", re.IGNORECASE)
_BLOCK_BYTES = 1 << 20
_MAX_FRAGMENTS = 300  # beyond which parsing each line once is quicker than a search for each


def _fragment(token: Any) -> bytes:
    """What every spelling of it in JSON has, so that few lines need parsing. It may be empty."""
    if not isinstance(token, str | int | float) or _SPELT_MANY_WAYS.fullmatch(str(token)):
        return b""
    return max((run.strip("0") for run in re.findall("[A-Za-z0-9]+", str(token))), key=len, default="").encode()


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, tuple) else value


class Scrub:
    """Tokens that were forgotten together. `sizes` are those of this learner's files then, by hour."""

    def __init__(self, schema: Schema, sizes: dict[int, int]) -> None:
        self.schema, self.sizes, self.has_begun = schema, sizes, False
        self._erasures, self._fragments = Erasures(), set[bytes]()

    def add(self, field: str, token: Any) -> None:
        self._erasures.add(self.schema, field, token, 1, math.inf)
        self._fragments.add(_fragment(token) if len(self.schema.keys_of(field, token)) == 1 else b"")

    def _scrubbed(self, values: bytes) -> bytes:
        """`values` is what follows a line's own part."""
        try:
            row = records.unpack(records.pack(json.loads(b"{" + values[1:])))
        except records.MALFORMED:  # it has no values, or is not ours
            return values
        if (cleaned := self._erasures.cleaned(self.schema, row, 0, 0)) is row:
            return values
        for kept in (cleaned, _without_nulls(cleaned)):  # null may be longer than the token
            text = b"," + json.dumps(kept, separators=(",", ":"), ensure_ascii=False).encode()[1:]
            if kept and len(text) <= len(values):
                return text.ljust(len(values))
        return b"}".ljust(len(values))

    def changes(self, lines: bytearray, stop: int) -> Iterator[tuple[int, bytes]]:
        """Where to write what, in the lines that end before `stop`."""
        reads_all = b"" in self._fragments or len(self._fragments) > _MAX_FRAGMENTS
        for fragment in [b""] if reads_all else self._fragments:
            yield from self._changes_around(fragment, lines, stop)

    def _changes_around(self, fragment: bytes, lines: bytearray, stop: int) -> Iterator[tuple[int, bytes]]:
        end = -1
        while self._erasures.keys and (found := lines.find(fragment, end + 1, stop)) >= 0:
            start, end = lines.rfind(b"\n", 0, found) + 1, lines.find(b"\n", found, stop)
            if end < 0:
                return
            if own := OWN_PART.match(lines, start, end):
                values = bytes(lines[own.end() : end])
                if (scrubbed := self._scrubbed(values)) != values:
                    yield own.end(), scrubbed


def scrub_file(path: str, scrubs: Sequence[tuple[Scrub, int]]) -> None:
    """Each comes with the number of bytes that it covers."""
    with open(path, "rb") as source, contextlib.ExitStack() as stack:
        target, offset, last = None, 0, max(size for _, size in scrubs)
        while offset < last and (lines := bytearray(source.read(_BLOCK_BYTES) + source.readline())):
            for scrub, size in scrubs:
                for at, text in scrub.changes(lines, max(size - offset, 0)):
                    lines[at : at + len(text)] = text
                    target = target or stack.enter_context(system.Handle(path, os.O_WRONLY))
                    target.write_at(text, offset + at)
            offset += len(lines)
        if target is not None:
            os.fsync(target.descriptor)
