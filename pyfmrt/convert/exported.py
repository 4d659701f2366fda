"""One of our models as other tools keep theirs: a row for every id from 0 up, and no scale or offset."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pyfmrt.convert.blocks import Floats, padded
from pyfmrt.convert.contents import Contents, slices
from pyfmrt.errors import InputError, short_repr
from pyfmrt.optimizers import AdaGrad
from pyfmrt.rows.kinds import is_id
from pyfmrt.table import layout
from pyfmrt.util.caching import cached_property

_MAX_IDS = 2**31 - 1
_FREE_GAP_BYTES = 1 << 30
_MAX_GAPS_PER_ID = 15
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Dense:
    """An id that the model lacks gets zero weights, which score as its absence does. Slots are as in blocks.py."""

    def __init__(self, contents: Contents, tool: str) -> None:
        self._contents, self._tool = contents, tool
        header = contents.header
        self.rules, self.k = header.settings.rules, header.settings.k
        if header.settings.network is not None:
            raise self.refusal("it is a DeepFM, and its network would be lost")
        if header.settings.buckets is not None:
            raise self.refusal("it hashes its ids into buckets, and ids there are taken as they stand")
        self._check_fields()
        if self.rules.compress_values:
            raise self.refusal("it compresses large values, and values there are taken as they stand")
        self._id_columns = [number for number, field in enumerate(header.schema.fields) if is_id(field.kind)] or [0]
        self.fields = len(self._id_columns)
        self.needs_fields = header.settings.field_aware and self.fields > 1
        self.has_sums = header.has_state and isinstance(header.settings.optimizer, AdaGrad)
        self.bias = header.totals["bias"] + header.settings.offset
        self.bias_sum = max(header.totals["bias_sum"], 1.0)
        last = slice(header.features - 1, header.features)
        self.ids = int(contents.features(last)[0][0]) + 1 if header.features else 1
        if self.ids > _MAX_IDS:
            raise self.refusal(f"it has the id {self.ids - 1:,}, and ids there must be below {_MAX_IDS:,}")

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self._tool} cannot express this model: {reason}")

    def _check_fields(self) -> None:
        for name, kind in self._contents.header.schema.fields:
            if name is None and is_id(kind):
                raise self.refusal("a numbered field was removed, and its entries would count again")
            if name is not None and not is_id(kind):
                raise self.refusal(
                    f'the field {short_repr(name)} has hashed keys, and only fields of the kind "id" carry over'
                )

    def check_gaps(self, row_bytes: int) -> None:
        held = self._contents.header.features
        gaps = self.ids - held
        if gaps * row_bytes > _FREE_GAP_BYTES and gaps > _MAX_GAPS_PER_ID * held:
            raise self.refusal(
                f"its {held:,} ids reach up to {self.ids - 1:,}, so the gaps would take {gaps * row_bytes:,} bytes"
            )

    @cached_property
    def has_linear(self) -> bool:
        return any(self._contents.weights(piece)["linear"].any() for piece in self._contents.pieces())

    def _with_gaps(self, piece: slice, held: Floats, slot_axis: int) -> Iterator[Floats]:
        """The rows of the ids after the previous piece's last, up to this one's."""
        features = self._contents.features
        first = int(features(slice(piece.start - 1, piece.start))[0][0]) + 1 if piece.start else 0
        places: NDArray[np.int64] = features(piece)[0].astype(np.int64) - first
        for span in slices(int(places[-1]) + 1, held[0].nbytes):
            low, high = np.searchsorted(places, [span.start, span.stop])
            rows = _blank((span.stop - span.start, *held.shape[1:]), slot_axis)
            rows[places[low:high] - span.start] = held[low:high]
            yield rows

    def linear(self, slots: int) -> Iterator[Floats]:
        """Pieces of [id][slot]."""
        contents = self._contents
        if not contents.header.features:
            yield _blank((1, slots), 1)
        for piece in contents.pieces():
            held = _blank((piece.stop - piece.start, slots), 1)
            held[:, 0] = contents.weights(piece)["linear"]
            if slots > 1 and self.has_sums:
                held[:, 1] = np.maximum(contents.state(piece)["linear_sum"], 1)
            yield from self._with_gaps(piece, held, 1)

    def vectors(self, columns: int, slots: int, k: int) -> Iterator[Floats]:
        """Pieces of [id][column][slot][padded factor]. An FM's one vector is repeated in every column."""
        contents, shape = self._contents, (columns, slots, padded(k))
        scale = contents.header.totals["pair_scale"]
        kept = self._id_columns if contents.header.settings.field_aware else [0]
        if not contents.header.features:
            yield _blank((1, *shape), 2)
        for piece in slices(contents.header.features, 8 * math.prod(shape)):
            held = _blank((piece.stop - piece.start, *shape), 2)
            vectors = layout.vectors_of(contents.weights(piece))[:, kept, : self.k]
            held[:, :, 0, : self.k] = vectors * math.sqrt(scale)
            if slots > 1 and self.has_sums and scale:
                state, per_weight = contents.state(piece), contents.header.settings.update_rule.per_weight
                sums = state["vector_sums"][:, kept, : self.k] if per_weight else state["factor_sum"][:, None, None]
                # Shorter vectors have steeper gradients. The 1 that every sum starts at stays.
                squares = sums.astype(np.float64) - 1
                held[:, :, 1, : self.k] = np.clip(1 + squares / scale, 1, _FLOAT32_MAX)
            yield from self._with_gaps(piece, held, 2)


def _blank(shape: tuple[int, ...], slot_axis: int) -> Floats:
    """Weights of 0, and sums of 1."""
    rows = np.zeros(shape, np.float32)
    np.moveaxis(rows, slot_axis, 0)[1:] = 1
    return rows
