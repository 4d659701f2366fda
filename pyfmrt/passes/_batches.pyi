import numpy as np
from numpy.typing import NDArray

from pyfmrt.rows._batch import Batch

def arrays_of(batch: Batch, rows: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]: ...
def batch_of(entries: NDArray[np.uint8], lengths: NDArray[np.int64]) -> Batch: ...
