"""Size limits, checked before anything is allocated. docs/reference.md lists them."""

MAX_DIM = 16_384
MAX_STATE_SIZE = 4 * MAX_DIM  # Of a user's optimizer.
MAX_TABLES = 10_000
MAX_NAME_LENGTH = 256
MAX_CAPACITY = 10**12
MAX_COUNT = 2**32 - 1
MAX_CLOCK = 2**63 - 1
MAX_TRAINERS = 4_096
# Positions in a batch and slots in a shard are int32.
MAX_IDS_PER_CALL = 2**28
MAX_BATCH_IDS = 2**31 - 2  # Over all tables of a call.
MAX_SLOTS = 2**31 - 1
# The rows that one lookup returns, and the part of them that one worker sends.
MAX_LOOKUP_BYTES = 16 * 2**30
MAX_REPLY_BYTES = 2**30
# The IDs that one call of `records` asks for, and that one of `top` returns.
MAX_RECORD_IDS = 2**22
# One message to a worker. Steps above it stream; a lookup's IDs must fit.
MAX_REQUEST_BYTES = 2**27
# The arrays of one call in shared memory. Larger ones go over the wire.
MAX_REGION_BYTES = 2**28
# One call to a gateway, which holds all of it in memory. gateway.proto states these.
MAX_GATEWAY_REQUEST_BYTES = 8 * 2**20
MAX_GATEWAY_FEATURES = 1_024
MAX_GATEWAY_IDS = 2**20
MAX_GATEWAY_ROW_BYTES = 256 * 2**20
# The rows of one message of a lookup or a step. A piece fits a core's cache, and costs far more
# than its message does. In shared memory the bytes cost less, so it takes more of them.
PIECE_BYTES, SHARED_PIECE_BYTES = 2**20, 2**21
# Fewer bytes cost no more on the wire than in shared memory.
LEAST_SHARED_BYTES = 2**15
# What streams and files move at a time.
CHUNK_BYTES = 8 * 2**20
