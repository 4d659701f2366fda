"""The ids of the latest labelled rows, so that one that is sent again is learned once."""

from collections.abc import Iterable, Iterator

from pyfmrt.runtime.state._join import key_of
from pyfmrt.runtime.state.join import Piece, in_pieces
from pyfmrt.runtime.wire import records

REMEMBERED = 500_000  # at least, and at most twice as many
_WITH_ID = 0x96  # how an array of six items starts in msgpack


class LabelIds:
    def __init__(self) -> None:
        self._older: dict[int, None] = {}
        self._newer: dict[int, None] = {}

    def add(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._newer[key] = None
            if len(self._newer) == REMEMBERED:
                self._older, self._newer = self._newer, {}

    def is_new(self, event: bytes) -> bool:
        """Notes its id. Rows without one all count, since two may well be equal."""
        if event[0] != _WITH_ID:
            return True
        if (key := key_of(records.unpack(event)[5])) in self._newer or key in self._older:
            return False
        self.add([key])
        return True

    def pieces(self) -> Iterator[Piece]:
        return in_pieces("labels", [*self._older, *self._newer])
