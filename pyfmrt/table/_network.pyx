"""The memory that a DeepFM's network lives in.

Addresses are set aside for as many fields as it can ever have, and pages are used only as fields come. So no weight
ever moves, and scoring needs no lock.
"""

cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt.kernels._types cimport FIELD_BLOCKS, MAX_INPUTS, Kernels, Layer, Network
from pyfmrt.table._index cimport mix64
from pyfmrt.util._platform cimport load_ordered, map_pages, swap_ordered, unmap_pages, use_huge_pages
from pyfmrt.util._sync cimport lock, unlock

from pyfmrt.errors import CapacityError
from pyfmrt.table.network import Weights


cdef void _randomize(
    const Network* network, const Kernels* kernels, int64_t at, int rows, const Layer* layer, int64_t inputs, int number
) noexcept nogil:
    """He's uniform start, for a layer with this many inputs in all."""
    cdef uint64_t seed = mix64(mix64(network.seed + 1) + number)
    kernels.randomize(network.weights + at, rows, layer.units, layer.width, seed, <float>sqrt(6.0 / inputs))


cdef void start_fields(Network* network, const Kernels* kernels, int64_t fields, bint holds_gil) noexcept nogil:
    """Gives starting weights to the fields that lack them, and with the first field to the later layers."""
    cdef const Layer* layers = network.layers
    cdef int64_t number, block = network.padded_k * layers[0].width
    fields = min(fields, (network.room - network.fields_at) // block)
    if load_ordered(&network.started) >= fields:
        return
    lock(holds_gil)
    for number in range(1, network.depth if network.started == 0 else 0):
        _randomize(
            network, kernels, layers[number].at + layers[number].width, layers[number - 1].units, &layers[number],
            layers[number - 1].units, 2 * number,
        )
    for number in range(network.started, fields):
        _randomize(
            network, kernels, network.fields_at + number * block, network.k, layers, fields * network.k,
            FIELD_BLOCKS + number,
        )
    swap_ordered(&network.started, max(network.started, fields))
    unlock()


@cython.final
@cython.auto_pickle(False)
cdef class NetworkMemory:
    """With `fields`, it only scores, and has room for just that many."""

    def __cinit__(self, plan, fields=None):
        cdef Network* network = &self.network
        cdef int64_t unit = 0
        architecture = plan.architecture
        self.plan = plan
        network.k, network.padded_k, network.seed = plan.k, plan.padded_k, plan.seed
        network.pooled = architecture.pooled
        for units, width, at, leak in zip(architecture.hidden, plan.widths, plan.starts, architecture.leaks):
            network.layers[network.depth] = Layer(at=at, unit=unit, units=units, width=width, leak=leak)
            network.depth += 1
            unit += width
        network.units, network.output_at, network.fields_at = unit, plan.output_at, plan.size(0)
        for field in architecture.unpaired:
            network.unpaired[<int>field] = True
        network.room = plan.size(plan.max_fields if fields is None else fields)
        cdef int64_t state_floats = 0 if fields is not None else plan.state_size(plan.max_fields)
        cdef int64_t size = (network.room + state_floats) * sizeof(float)
        network.weights = <float*>map_pages(size)
        if network.weights == NULL:
            raise CapacityError(f"out of memory: the network needs {size:,} bytes")
        use_huge_pages(network.weights, size, False)
        self._mapped_bytes = size
        network.state = network.weights + network.room if state_floats else NULL

    def __dealloc__(self):
        if self._mapped_bytes:
            unmap_pages(self.network.weights, self._mapped_bytes)

    @property
    def bytes(self) -> int:
        fields = self.network.started
        return 4 * (self.plan.size(fields) + (0 if self.network.state == NULL else self.plan.state_size(fields)))

    def read(self, bint with_state) -> Weights:
        cdef const Network* network = &self.network
        cdef int64_t fields = load_ordered(&network.started), size = 4 * self.plan.size(fields)
        weights, state = (<char*>network.weights)[:size], b""
        with_state &= network.state != NULL
        if with_state and self.plan.has_moments:
            state = (<char*>network.state)[:size] + (<char*>(network.state + network.room))[:size]
        elif with_state:
            state = (<char*>network.state)[:4 * (FIELD_BLOCKS + fields)]
        return Weights(self.plan, fields, weights, state)

    def write(self, weights: Weights) -> None:
        """Weights without optimiser state get a fresh one."""
        cdef Network* network = &self.network
        cdef bytes numbers = weights.numbers, state = weights.state
        cdef int64_t i, fields = weights.fields, size = len(numbers), old_size = 4 * self.plan.size(network.started)
        cdef bint has_moments = self.plan.has_moments
        if (
            fields < 0 or size != 4 * self.plan.size(fields) or size > 4 * network.room
            or network.state != NULL and len(state) not in (0, 4 * self.plan.state_size(fields))
        ):
            raise ValueError("these weights do not fit this network")
        memset(network.weights, 0, old_size)
        memcpy(network.weights, <char*>numbers, size)
        if network.state != NULL and has_moments:
            for i in range(2):
                memset(network.state + i * network.room, 0, old_size)
                if state:
                    memcpy(network.state + i * network.room, <char*>state + i * size, size)
        elif network.state != NULL:
            for i in range(FIELD_BLOCKS + min(<int64_t>MAX_INPUTS, <int64_t>self.plan.max_fields)):
                network.state[i] = 1
            memcpy(network.state, <char*>state, len(state))
        swap_ordered(&network.started, fields)
