"""Chooses the kernels for this CPU, once, at import."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from pyfmrt.kernels._types cimport Kernels

import importlib
import os


cdef extern from "kernels/_cpu.h" nogil:
    bint cpu_has_avx2()
    bint cpu_has_avx_vnni()
    bint cpu_has_avx512()
    bint cpu_has_avx512_vnni()

ctypedef void (*ListKernels)(Kernels* kernels, bint vnni) noexcept nogil


def available() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return ["avx512"] * bool(cpu_has_avx512()) + ["avx2"] * bool(cpu_has_avx2()) + ["baseline"]


cdef str _name = os.environ.get("PYFMRT_SIMD") or available()[0]
if _name not in available():
    raise ImportError(f"PYFMRT_SIMD is {_name!r}, but this CPU runs only: {', '.join(available())}")
cdef bint _vnni = os.environ.get("PYFMRT_VNNI") != "0" and (
    cpu_has_avx512_vnni() if _name == "avx512" else _name == "avx2" and cpu_has_avx_vnni()
)
cdef Kernels _kernels
(<ListKernels>PyCapsule_GetPointer(importlib.import_module(f"pyfmrt._kernels_{_name}").capsule, "pyfmrt.kernels"))(
    &_kernels, _vnni
)


cdef const Kernels* chosen_kernels() noexcept:
    return &_kernels


def uses_vnni() -> bool:
    """Whether int8 vectors are multiplied by VNNI, which changes no score. PYFMRT_VNNI=0 turns it off."""
    return _vnni


def simd() -> str:
    """The instruction set in use: "avx512", "avx2" or "baseline". PYFMRT_SIMD forces one."""
    return _name
