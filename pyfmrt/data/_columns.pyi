import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.tables import Column
from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec

def encode_columns(codec: Codec, columns: list[tuple[int, Column]], start: int, stop: int, batch: Batch) -> None: ...
def encode_sparse(
    codec: Codec, ends: NDArray[np.int64], ids: NDArray[np.int64], values: NDArray[np.float64], batch: Batch
) -> None: ...
