import numpy as np
from numpy.typing import NDArray

from pyfmrt.table._table import Table

def table_keys(keys: list[int], buckets: int) -> list[int]: ...
def rows_by_key(
    table: Table, keys: NDArray[np.uint64], columns: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.bool_]]: ...
def set_weights(table: Table, keys: NDArray[np.uint64], columns: int, weights: NDArray[np.uint8]) -> None: ...
def sparse_product(
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    values: NDArray[np.float64],
    height: int,
    dense: NDArray[np.float64],
) -> NDArray[np.float64]: ...
