import numpy as np
from numpy.typing import NDArray

def add_noise(
    sums: NDArray[np.int64], deviation: float, words: NDArray[np.uint64], out: NDArray[np.float32]
) -> int: ...
