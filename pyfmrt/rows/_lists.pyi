import numpy as np
from numpy.typing import NDArray

def index_keys(name: str, first: int, count: int) -> NDArray[np.uint64]: ...
