"""libpyfmrt: the package's tokeniser, index, forward pass, auction and reader of files, behind the calls of pyfmrt.h.

Module initialisation never runs here. It is what sets module-level variables and cimported functions, so neither may be
reached: shared code comes by `include`, or inline from a .pxd. tests/capi/test_capi_build.py holds it to that.
"""

from libc.errno cimport EINTR, ENOMEM, errno
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, M_LN2, NAN, copysign, exp, isfinite, isnan, ldexp, log, log1p, sqrt
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, getenv, malloc, qsort, realloc
from libc.string cimport memcmp, memcpy, memmove, memset, strcmp, strerror, strlen
from posix.fcntl cimport O_RDONLY
from posix.stat cimport S_ISDIR, S_ISREG, fstat, stat, struct_stat
from posix.unistd cimport close, getcwd, pread, sysconf, usleep

from pyfmrt.engine._candidate_set cimport Auction, Candidate, CandidateSet, row_at, size_of
from pyfmrt.kernels._types cimport (
    ABSENT, FLOAT16, FLOAT32, INT16, INT8, MAX_INPUTS, MAX_LAYERS, FeatureSums, Layer, Offers, is_one, tail_bytes,
)
from pyfmrt.rows._lists cimport CLOCK, CONTINUED, LENGTH, MEAN, NUMBERS, PLAIN, SUM, Listing
from pyfmrt.table._index cimport (
    DEPTH_BITS, NO_SLOT, Bucket, Index, Segment, Slab, buckets_of, find, link_of, prefix_of, probe_for,
)
from pyfmrt.table._table cimport ERASED, MAX_FACTORS, Patch, release_patch, visible_row
from pyfmrt.util._platform cimport add_ordered, load_ordered, store_u64, swap_ordered

include "../storage/faults.pxi"
include "externs.pxi"

include "../rows/_tokens.pyx"
include "../rows/listed_items.pxi"
include "../rows/value_steps.pxi"
include "../rows/ordering.pxi"
include "../table/_index.pyx"
include "../table/weight_rows.pxi"
include "../engine/_forward.pyx"
include "../engine/candidate_set.pxi"
include "../engine/candidate_rounds.pxi"
include "../engine/candidate_network.pxi"
include "../engine/candidate_overrides.pxi"
include "../switch/shares.pxi"
include "../storage/msgpack.pxi"
include "../storage/frame.pxi"
include "../storage/arrays.pxi"
include "../storage/flat_tables.pxi"

include "files.pxi"
include "header_values.pxi"
include "schema.pxi"
include "header.pxi"
include "tables.pxi"
include "versions.pxi"
include "feed.pxi"
include "model.pxi"
include "encoding.pxi"
include "scoring.pxi"
include "candidates.pxi"
