# An auction's candidates, as plain structs.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from pyfmrt.kernels._types cimport Entry


cdef struct Candidate:
    int32_t start  # of its entries, and of their places in `feature_of`
    int32_t size  # negated if any of its values is not 1
    uint64_t own  # a tag over the float bits of its own pairs: one word, so that threads share it without a lock

cdef struct CandidateSet:  # holds keys and not slots, so learning cannot outdate it
    const Entry* entries  # borrowed
    Candidate* candidates
    int64_t count
    int64_t size  # of all the entries
    int64_t longest
    bint named  # whether the rows were mappings, so that a candidate's field hides the context's
    int fields
    int32_t* field_counts  # for each field, how many candidates name it
    int32_t* column_of  # for each field, its place in `columns`
    int32_t* columns  # the fields that candidates use
    int column_count
    Entry* features  # the distinct ones, each with a value of 1. In a large set the frequent come first
    int64_t feature_count
    int32_t* feature_of  # for each entry
    int64_t tag_in_use  # guards the next three
    int64_t tagged_table
    int64_t tagged_changes
    uint32_t tag  # of own pairs that were summed with that table, at that count of its changes

cdef struct Auction:
    const Entry* context  # in order of field, if `named`
    int64_t context_size
    bint named
    const int64_t* select  # NULL for all the candidates
    int64_t count
    double* scores


cdef inline int32_t size_of(const Candidate* candidate) noexcept nogil:
    return max(candidate.size, -candidate.size)


cdef inline int64_t row_at(const Auction* auction, int64_t i) noexcept nogil:
    return i if auction.select == NULL else auction.select[i]
