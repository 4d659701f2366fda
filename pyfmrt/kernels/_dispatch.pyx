"""Chooses the kernels for this CPU, once, at import."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from pyfmrt.kernels._types cimport Kernels
from pyfmrt.util._platform cimport cpu_has_avx2, cpu_has_avx512

import importlib
import os


def available() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return ["avx512"] * bool(cpu_has_avx512()) + ["avx2"] * bool(cpu_has_avx2()) + ["baseline"]


cdef str _name = os.environ.get("PYFMRT_SIMD") or available()[0]
if _name not in available():
    raise ImportError(f"PYFMRT_SIMD is {_name!r}, but this CPU runs only: {', '.join(available())}")
cdef const Kernels* _kernels = <const Kernels*>PyCapsule_GetPointer(
    importlib.import_module(f"pyfmrt._kernels_{_name}").capsule, "pyfmrt.kernels"
)


cdef const Kernels* chosen_kernels() noexcept:
    return _kernels


def simd() -> str:
    """The instruction set in use: "avx512", "avx2" or "baseline". PYFMRT_SIMD forces one."""
    return _name
