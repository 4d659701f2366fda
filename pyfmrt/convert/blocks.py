"""The order in which libffm and xLearn keep an FFM's vectors: four weights, then the same four of each other slot.

A slot is one of the numbers kept for a parameter: slot 0 is the weight, and slot 1 its AdaGrad sum.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def padded(k: int) -> int:
    return -(-k // 4) * 4


def from_blocks(rows: Floats, columns: int, slots: int) -> Floats:
    """Flat rows as [id][column][slot][factor]."""
    blocks = rows.shape[1] // (columns * slots * 4)
    by_slot = rows.reshape(len(rows), columns, blocks, slots, 4).swapaxes(2, 3)
    return by_slot.reshape(len(rows), columns, slots, blocks * 4)


def to_blocks(vectors: Floats) -> bytes:
    """The other way."""
    ids, columns, slots, factors = vectors.shape
    return vectors.reshape(ids, columns, slots, factors // 4, 4).swapaxes(2, 3).astype("<f4").tobytes()
