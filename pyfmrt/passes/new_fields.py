"""Which of a batch's unknown names become fields. Each field of an FFM widens every feature, so junk keys must not."""

import collections
import zlib
from collections.abc import Mapping, Set

from pyfmrt.engine._engine import Engine
from pyfmrt.storage.header import MAX_PENDING_FIELDS

_FEW_FIELDS = 32
_FEW_IN_A_ROW = 16


def admitted(
    engine: Engine, unknown: Mapping[str | int, int], seen_once: Set[str]
) -> tuple[dict[str | int, int], tuple[int, ...]]:
    """The names to add, each with its first row, and the table's `pending_fields` once that is done.

    While a model has few fields, a row may add a few more at once. Any other name waits until a second row has it.
    """
    settings, fields, pending = engine.settings, len(engine.schema), dict.fromkeys(engine.table.pending_fields)
    if not settings.field_aware and settings.network is None:
        return dict(unknown), ()
    in_row, added = collections.Counter(unknown.values()), dict[str | int, int]()
    first_row = min(in_row) if not fields else None
    for name, row in sorted(unknown.items(), key=lambda item: item[1]):
        key = zlib.crc32(str(name).encode(errors="surrogatepass"))
        has_room = fields + len(added) < _FEW_FIELDS and in_row[row] <= _FEW_IN_A_ROW
        if name not in seen_once or row == first_row or has_room or key in pending:
            added[name] = row
            pending.pop(key, None)
        else:
            pending[key] = None
    return added, tuple(pending)[-MAX_PENDING_FIELDS:]
