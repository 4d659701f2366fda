"""Scores a catalog for one query, which is a user and a context. The caller lets one call in at a time.

With Q the sum of x * V over the query, an item's score is the query's own, plus what its profile adds to that,
plus its id's linear weight, plus its id's vector times the sum of Q and the profile's x * V.

Where many items share each profile, the profiles are summed first, and the scan follows learning at no cost.
A long catalog of items that share little is folded into one vector for each item, again after any change.
"""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabsf
from libc.stdint cimport int32_t, int64_t

from pyfmrt.engine._engine cimport Engine, borrow, give_back, view_of
from pyfmrt.engine._forward cimport ModelView, Workspace, raw_score, reserve, sums_of
from pyfmrt.kernels._types cimport FeatureRows, Kernels
from pyfmrt.recommender._catalog cimport Catalog, Profiles
from pyfmrt.recommender._item_vectors cimport Buffer
from pyfmrt.rows._batch cimport Batch


cdef enum:
    TILE = 64  # items that are handled at a time, to stay in the nearest cache
    SHARING = 8  # items to a profile, from which all profiles are summed first
    LONG_SCAN = 4096  # items; below it, handing over the GIL costs more than it gives
    RUN = 32  # merits that are ruled out together

cdef int32_t _IN_ORDER[TILE]
cdef int32_t _ALL_FIRST[TILE]  # zeros
_IN_ORDER[:] = list(range(TILE))


cdef inline bint _is_worse(const float* merits, int32_t a, int32_t b) noexcept nogil:
    return merits[a] < merits[b] or merits[a] == merits[b] and a > b


cdef void _sink(const float* merits, int32_t* heap, int64_t size, int64_t at) noexcept nogil:
    """The heap has the worst at its top."""
    cdef int64_t child = 2 * at + 1
    while child < size:
        child += child + 1 < size and _is_worse(merits, heap[child + 1], heap[child])
        if not _is_worse(merits, heap[child], heap[at]):
            return
        heap[at], heap[child] = heap[child], heap[at]
        at, child = child, 2 * child + 1


cdef void _select(const float* merits, int64_t count, int32_t* best, int64_t n) noexcept nogil:
    """The indices of the n highest merits, best first, and the earlier of two equal ones first."""
    cdef int64_t i, first, size
    cdef int above
    cdef float floor
    for i in range(n):
        best[i] = <int32_t>i
    for i in reversed(range(n // 2)):
        _sink(merits, best, n, i)
    first = n
    while first < count:
        floor, above, size = merits[best[0]], 0, min(<int64_t>RUN, count - first)
        for i in range(size):  # without a branch, so that it vectorises
            above |= merits[first + i] > floor
        for i in range(first, first + size if above else first):
            if merits[i] > merits[best[0]]:
                best[0] = <int32_t>i
                _sink(merits, best, n, 0)
        first += size
    for size in reversed(range(1, n)):
        best[0], best[size] = best[size], best[0]
        _sink(merits, best, size, 0)


cdef void _to_merits(float* scores, int64_t count, bint by_closeness, float aim) noexcept nogil:
    """Higher is better. Whatever overflowed becomes finite, as minus infinity marks an excluded item."""
    cdef float merit, most = FLT_MAX
    cdef int64_t i
    for i in range(count):
        merit = -fabsf(aim - scores[i]) if by_closeness else scores[i]
        merit = merit if merit > -most else -most
        scores[i] = merit if merit < most else most


@cython.final
@cython.auto_pickle(False)
cdef class Ranker:
    """`by_closeness` ranks by how near a score is to 1, and not by how high it is."""

    cdef Engine _engine
    cdef Catalog _catalog
    cdef const Kernels* _kernels
    cdef bint _by_closeness
    cdef Buffer _query_sum, _profile_sums, _profile_scores, _merits, _picks, _best, _folded_sums, _folded_scores
    cdef int64_t _folded_at  # the catalog's count of changes

    def __cinit__(self, Engine engine not None, Catalog catalog not None, bint by_closeness):
        self._engine, self._catalog, self._kernels, self._by_closeness = engine, catalog, engine.kernels, by_closeness
        self._query_sum, self._profile_sums, self._profile_scores = Buffer(), Buffer(), Buffer()
        self._merits, self._picks, self._best = Buffer(), Buffer(), Buffer()
        self._folded_sums, self._folded_scores, self._folded_at = Buffer(), Buffer(), -1
        self._query_sum.reserve(catalog.ids.k * sizeof(float))

    cdef double _sum_query(self, Batch query) except? -1:
        """Returns the score of the query alone."""
        cdef Workspace space = borrow(self._engine)
        cdef ModelView view = view_of(self._engine, self._catalog.table, 1, True)
        reserve(&space.work, &view.shape, max(query.size, 1))
        cdef double score = raw_score(&view, sums_of(&view, query.entries, query.size, &space.work))
        self._kernels.sum_terms(view.shape.k, space.work.terms, space.work.term_count, <float*>self._query_sum.data)
        give_back(self._engine, space)
        return score

    cdef inline void _sum_profile(self, Profiles profiles, int64_t number, int64_t at) noexcept nogil:
        cdef int64_t k = profiles.features.k
        (<float*>self._profile_scores.data)[at] = self._kernels.join_parts(
            k, profiles.features.rows(), profiles.parts(number), profiles.size(number),
            <const float*>self._query_sum.data, <float*>self._profile_sums.data + at * k,
        )

    cdef inline FeatureRows _summed_profiles(self) noexcept nogil:
        return FeatureRows(vectors=<float*>self._profile_sums.data, linear=<float*>self._profile_scores.data)

    cdef void _scan_shared(self, Profiles profiles, int64_t count) noexcept nogil:
        cdef int64_t number
        for number in range(profiles.count):
            self._sum_profile(profiles, number, number)
        self._kernels.scan(
            profiles.features.k, self._catalog.ids.rows(), NULL, count, self._summed_profiles(),
            self._catalog.profile_of(), <float*>self._merits.data,
        )

    cdef void _scan_one_by_one(self, Profiles profiles, const int32_t* picks, int64_t count) noexcept nogil:
        cdef int32_t places[TILE]
        cdef int64_t i, size, first = 0
        while first < count:
            size = min(<int64_t>TILE, count - first)
            for i in range(size):
                places[i] = <int32_t>(first + i) if picks == NULL else picks[first + i]
                self._sum_profile(profiles, self._catalog.profile_of()[places[i]], i)
            self._kernels.scan(
                profiles.features.k, self._catalog.ids.rows(), places, size, self._summed_profiles(), _IN_ORDER,
                <float*>self._merits.data + first,
            )
            first += size

    cdef void _scan_folded(self, Profiles profiles, int64_t count) noexcept nogil:
        cdef const int32_t* profile_of = self._catalog.profile_of()
        cdef FeatureRows ids = self._catalog.ids.rows(), features = profiles.features.rows()
        cdef float* sums = <float*>self._folded_sums.data
        cdef float* scores = <float*>self._folded_scores.data
        cdef float nothing = 0
        cdef int64_t i, size, first = 0, k = profiles.features.k
        while first < count:
            size = min(<int64_t>TILE, count - first)
            for i in range(first, first if self._folded_at == self._catalog.changes else first + size):
                scores[i] = ids.linear[i] + self._kernels.join_parts(
                    k, features, profiles.parts(profile_of[i]), profiles.size(profile_of[i]), ids.vectors + i * k,
                    sums + i * k,
                )
            self._kernels.scan(
                k, FeatureRows(vectors=sums + first * k, linear=scores + first), NULL, size,
                FeatureRows(vectors=<float*>self._query_sum.data, linear=&nothing), _ALL_FIRST,
                <float*>self._merits.data + first,
            )
            first += size
        self._folded_at = self._catalog.changes

    cdef int _scan(self, const int32_t* picks, int64_t count) except -1:
        """Sets the merits to what each item adds to the query's score."""
        cdef Profiles profiles = self._catalog.profiles
        cdef bint shared = profiles.in_use * SHARING <= count  # by what a file holds, as it decides the rounding
        cdef int64_t k = profiles.features.k, sums = max(profiles.count if shared else 0, <int64_t>TILE)
        self._profile_sums.reserve(sums * k * sizeof(float))
        self._profile_scores.reserve(sums * sizeof(float))
        self._merits.reserve(count * sizeof(float))
        if picks != NULL or not shared and count < LONG_SCAN:
            self._scan_one_by_one(profiles, picks, count)
        elif count < LONG_SCAN:
            self._scan_shared(profiles, count)
        elif shared:
            with nogil:
                self._scan_shared(profiles, count)
        else:
            self._folded_sums.reserve(count * k * sizeof(float))
            self._folded_scores.reserve(count * sizeof(float))
            with nogil:
                self._scan_folded(profiles, count)
        return 0

    cdef double _find_merits(self, Batch query, const int32_t* picks, int64_t count) except? -1:
        """For the items at `picks`, or for all. Returns what turns a merit into a score when added to it."""
        cdef double own_score = self._sum_query(query)
        self._scan(picks, count)
        cdef float aim = <float>max(-FLT_MAX, min(1 - own_score, FLT_MAX))
        _to_merits(<float*>self._merits.data, count, self._by_closeness, aim)
        return 1 if self._by_closeness else own_score

    cdef int64_t _exclude(self, set keys) except -1:
        """From the merits of all items. Returns how many that were."""
        cdef dict places = self._catalog.ids.row_of
        cdef int64_t count = 0
        for key in keys:
            place = places.get(key)
            if place is not None:
                (<float*>self._merits.data)[<int64_t>place] = -INFINITY
                count += 1
        return count

    cdef int64_t _pick(self, list candidates, set excluded) except -1:
        cdef dict places = self._catalog.ids.row_of
        cdef int64_t count = 0
        self._picks.reserve(len(candidates) * sizeof(int32_t))
        for key in dict.fromkeys(candidates):
            place = places.get(key)
            if place is not None and key not in excluded:
                (<int32_t*>self._picks.data)[count] = place
                count += 1
        return count

    def top(self, Batch query not None, int64_t n, set excluded not None, list candidates) -> list:
        """The best n of these keys, or with None of all items, as (name, score)."""
        cdef int64_t i, count = self._catalog.ids.count if candidates is None else self._pick(candidates, excluded)
        if count == 0:
            return []
        cdef const int32_t* picks = NULL if candidates is None else <int32_t*>self._picks.data
        cdef double offset = self._find_merits(query, picks, count)
        n = min(n, count - (self._exclude(excluded) if candidates is None else 0))
        if n <= 0:
            return []
        self._best.reserve(n * sizeof(int32_t))
        cdef const float* merits = <float*>self._merits.data
        cdef int32_t* best = <int32_t*>self._best.data
        _select(merits, count, best, n)
        cdef list names = self._catalog.names
        return [(names[best[i] if picks == NULL else picks[best[i]]], offset + merits[best[i]]) for i in range(n)]

    def standing(self, Batch query not None, key, set excluded not None) -> tuple:
        """Of the other items that are not excluded: how many are better than this one, equal to it, and in all."""
        cdef int64_t i, better = 0, equal = 0, count = self._catalog.ids.count
        cdef int64_t place = self._catalog.ids.row_of[key]
        self._find_merits(query, NULL, count)
        cdef float* merits = <float*>self._merits.data
        cdef float own = merits[place]
        cdef int64_t others = count - self._exclude(excluded) - (key not in excluded)
        merits[place] = -INFINITY
        for i in range(count):
            better += merits[i] > own
            equal += merits[i] == own
        return better, equal, others
