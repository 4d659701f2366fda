import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats

OWN_COLUMNS: tuple[str, ...]
LABEL_WIDTH: int

def render(
    events: bytes | bytearray,
    places: NDArray[np.int64],
    labels: Floats,
    padded: bool,
    start: int,
    stop: int,
    lines: bytearray,
    starts: NDArray[np.int64],
) -> int: ...
