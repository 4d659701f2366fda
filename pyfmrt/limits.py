"""The stated limits. docs/reference.md lists them for users, and docs/data.md those of data files."""

MAX_FIELDS = 32_768
MAX_WEIGHTED_FIELDS = 1_024  # of an FFM or a DeepFM, which keep weights for each field
MAX_K = 1_024
MAX_ROW_FLOATS = 65_536  # fields times k, which bounds the scratch memory of one FFM row
MAX_TOKENS = 1_000_000  # in one row
MAX_IDS = 150_000_000  # the file's index must fit one msgpack bin of 4 GiB
MAX_MIN_COUNT = 4_095  # sightings are counted in 12 bits
MAX_MAGNITUDE = 1e15  # of a value, label or weight: its square must fit a float32
MAX_LINE_BYTES = 16 << 20
MAX_BATCH_BYTES = 256 << 20  # that a batch of a Parquet file's rows may expand to
MAX_GROUPS = 100_000  # that `evaluate` reports on
MAX_NESTING = 32  # of metadata, and of a line of JSON
MAX_HEADER_BYTES = 64 << 20  # schema and metadata in a model file
MAX_NAME_BYTES = 4 << 20  # of all field names, past which none is added. A switch's header holds them three times
MAX_LAYERS = 8
MAX_UNITS = 4_096  # in one layer
MAX_NETWORK_WEIGHTS = 4_000_000  # with padding. They and Adam's moments must fit the header of a model file
MAX_BATCH_SIZE = 1 << 24  # of a private model's online steps
