import numpy as np
from numpy.typing import NDArray

def take_lines(
    text: bytes, offset: int, label: bytes, first: int, per_id: int, out: NDArray[np.float32]
) -> tuple[int, int]: ...
