from pyfmrt.kernels._types cimport Kernels


cdef const Kernels* chosen_kernels() noexcept
