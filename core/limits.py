"""The stated limits. Producers refuse input past them, and aggregators refuse such snapshots."""

KIB = 1024
MIB = 1024 * KIB

MAX_KEYS = 200_000
MAX_KEY_CHARS = 1_000
MAX_NAME_CHARS = 200  # Of a run, a worker id or a launch id.
MAX_ITEM_BYTES = 64 * KIB
MAX_ITEM_DEPTH = 16
MAX_CONFIG_BYTES = MIB
MAX_TAGS = 100
MAX_NOTES_CHARS = 10_000
MAX_COMMAND_CHARS = 10_000
MAX_HOSTS = 10_000  # In a run's record.
MAX_PERCENTILES = 100
MAX_BINS = 4_096
MAX_CLASSES = 1_000_000
MAX_ARRAY_ELEMENTS = 65_536
MAX_IDS = 5_000_000  # Of one key in one flush. With their values, they fit one snapshot.
MAX_WINDOW = 1_000_000
MAX_WORLD_SIZE = 100_000
MAX_SNAPSHOT_BYTES = 128 * MIB  # Well under Redis's default proto-max-bulk-len of 512 MiB.
MAX_SNAPSHOT_VALUES = 1_000_000  # msgpack values: an item of a series is one, and so is a `bin`.
MAX_SNAPSHOT_TEXT = 16 * MIB  # Items cost far more to check and merge than samples of their size.
MAX_TABLE_VALUES = 20 * MAX_KEYS  # Each percentile of each key is one.
MAX_SAMPLES = 16_000_000  # What fits in one snapshot as float64.
MAX_WHOLE = 2**53 - 1  # Counts travel as float64, and iterations are sorted-set scores.

# Of a server's `maxclients`. Past it, a worker connects for each send.
WORKERS_SHARE_OF_CLIENTS = 0.8
