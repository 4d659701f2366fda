"""The time only to move the weight rows that a workload's FFM uses."""

import ctypes
import os
import shlex
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import pyfmrt
from benchmarks.timing import fastest
from benchmarks.workloads import Workload
from pyfmrt.table import layout

_FLAGS = {
    "avx512": ["-DVECTOR_BYTES=64", "-mavx512f"],
    "avx2": ["-DVECTOR_BYTES=32", "-mavx2"],
    "baseline": ["-DVECTOR_BYTES=16"],
}


def floor_job(workload: Workload, folder: Path, dtype: str = "float32", writes: bool = False) -> Callable[[], object]:
    """One pass, on huge pages and with the best of several prefetch distances."""
    source, library = Path(__file__).with_suffix(".c"), folder / f"floor-{dtype}.so"
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", *_FLAGS[pyfmrt.simd()]]
    subprocess.run([*compiler, str(source), "-o", str(library)], check=True)
    move_rows = ctypes.CDLL(str(library)).move_rows
    move_rows.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3]
    ids = np.array([key for row in workload.numbered for _, key in row], np.int64)
    stride = layout.weight_record(len(workload.fields), 4, dtype).itemsize
    weights = layout.page_memory(stride * (int(ids.max()) + 1) + 64)
    weights[:] = 1  # untouched pages would all be one page of zeros

    def one_pass(ahead: int) -> object:
        return move_rows(weights.ctypes.data, stride, ids.ctypes.data, len(ids), ahead, writes)

    times = fastest({str(ahead): partial(one_pass, ahead) for ahead in (0, 4, 16, 48)}, 3)
    return partial(one_pass, int(min(times, key=times.__getitem__)))
