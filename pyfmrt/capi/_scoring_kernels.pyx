"""The package's kernels, built once for each instruction set. Those that only learning needs are left out."""

include "../_kernels.pyx"


cdef public void list_scoring_kernels "LIST_KERNELS"(void* table, bint vnni) noexcept nogil:
    cdef Kernels* kernels = <Kernels*>table
    kernels.pair_sum = pair_sum
    if vnni:
        kernels.pair_sum = pair_sum_with_vnni
    kernels.context_partners = context_partners
    kernels.cross_terms = cross_terms
    kernels.project = project
    kernels.pair_fields = pair_fields
    kernels.run_layers = run_layers
