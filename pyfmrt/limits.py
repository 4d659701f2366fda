"""The stated limits. Their docstrings make the table in docs/reference/limits.md."""

MAX_FIELDS = 32_768
"""Fields, removed ones included, or columns in a file"""
MAX_WEIGHTED_FIELDS = 1_024  # they keep weights for each field
"""Fields of an FFM or a DeepFM"""
MAX_NAME_BYTES = 4 << 20  # a switch's header holds them three times
"""The names of all fields"""
MAX_K = 1_024
"""`k`"""
MAX_ROW_FLOATS = 65_536  # bounds the scratch memory of one row
"""An FFM's fields times `k`"""
MAX_TOKENS = 1_000_000
"""Tokens in a row"""
MAX_IDS = 150_000_000  # the file's index must fit one msgpack bin of 4 GiB
"""Ids or buckets in a model"""
MAX_MIN_COUNT = 4_095  # sightings are counted in 12 bits
"""`min_count`"""
MAX_MAGNITUDE = 1e15  # its square must fit a float32
"""The size of a value, label or weight"""
MAX_LAYERS = 8
"""Layers in a network"""
MAX_UNITS = 4_096
"""Units in a layer"""
MAX_NETWORK_WEIGHTS = 4_000_000  # with padding. They and Adam's moments must fit the header of a model file
"""Weights in a network"""
MAX_HEADER_BYTES = 64 << 20
"""A model's fields, network and metadata together"""
MAX_NESTING = 32
"""Nesting of metadata or JSON"""
MAX_LINE_BYTES = 16 << 20
"""A line or a cell of a log"""
MAX_BATCH_BYTES = 256 << 20
"""A batch of Parquet rows, unpacked"""
MAX_GROUPS = 100_000
"""Groups in `evaluate`"""
MAX_BATCH_SIZE = 1 << 24
"""A private optimiser's `batch_size`"""
