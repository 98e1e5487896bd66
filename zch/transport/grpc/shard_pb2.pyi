from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Version(_message.Message):
    __slots__ = ("epoch", "attempt", "step")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    attempt: int
    step: int
    def __init__(self, epoch: _Optional[int] = ..., attempt: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("identity", "epoch", "version", "buckets", "claim")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    identity: str
    epoch: int
    version: Version
    buckets: BucketRange
    claim: WriterClaim
    def __init__(self, identity: _Optional[str] = ..., epoch: _Optional[int] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., buckets: _Optional[_Union[BucketRange, _Mapping]] = ..., claim: _Optional[_Union[WriterClaim, _Mapping]] = ...) -> None: ...

class WriterClaim(_message.Message):
    __slots__ = ("epoch", "author")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    author: str
    def __init__(self, epoch: _Optional[int] = ..., author: _Optional[str] = ...) -> None: ...

class BucketRange(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data", "padding")
    class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DTYPE_UNSPECIFIED: _ClassVar[Array.DType]
        INT64: _ClassVar[Array.DType]
        FLOAT32: _ClassVar[Array.DType]
        UINT32: _ClassVar[Array.DType]
        BOOL: _ClassVar[Array.DType]
        BFLOAT16: _ClassVar[Array.DType]
    DTYPE_UNSPECIFIED: Array.DType
    INT64: Array.DType
    FLOAT32: Array.DType
    UINT32: Array.DType
    BOOL: Array.DType
    BFLOAT16: Array.DType
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    dtype: Array.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    padding: bytes
    def __init__(self, dtype: _Optional[_Union[Array.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., padding: _Optional[bytes] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("tables", "dims", "sizes", "ids")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    tables: bytes
    dims: bytes
    sizes: bytes
    ids: bytes
    def __init__(self, tables: _Optional[bytes] = ..., dims: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., ids: _Optional[bytes] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenRegionRequest(_message.Message):
    __slots__ = ("socket", "size")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    socket: str
    size: int
    def __init__(self, socket: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class OpenRegionReply(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    def __init__(self, key: _Optional[bytes] = ...) -> None: ...

class RegionUse(_message.Message):
    __slots__ = ("key", "number", "ids_bytes", "counts_bytes", "rows_bytes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    IDS_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROWS_BYTES_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    number: int
    ids_bytes: int
    counts_bytes: int
    rows_bytes: int
    def __init__(self, key: _Optional[bytes] = ..., number: _Optional[int] = ..., ids_bytes: _Optional[int] = ..., counts_bytes: _Optional[int] = ..., rows_bytes: _Optional[int] = ...) -> None: ...

class StoreState(_message.Message):
    __slots__ = ("seed", "tables_json", "step", "clock", "own_clock", "history", "own_steps")
    SEED_FIELD_NUMBER: _ClassVar[int]
    TABLES_JSON_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    OWN_CLOCK_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    OWN_STEPS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    tables_json: str
    step: int
    clock: int
    own_clock: bool
    history: _containers.RepeatedCompositeFieldContainer[Stretch]
    own_steps: int
    def __init__(self, seed: _Optional[int] = ..., tables_json: _Optional[str] = ..., step: _Optional[int] = ..., clock: _Optional[int] = ..., own_clock: bool = ..., history: _Optional[_Iterable[_Union[Stretch, _Mapping]]] = ..., own_steps: _Optional[int] = ...) -> None: ...

class Stretch(_message.Message):
    __slots__ = ("author", "last_step")
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    author: str
    last_step: int
    def __init__(self, author: _Optional[str] = ..., last_step: _Optional[int] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("addresses", "identity", "version", "epoch")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    identity: str
    version: Version
    epoch: int
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., identity: _Optional[str] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("rank", "world_size", "incarnation", "origin", "identity", "state", "epoch", "version", "staged", "provisional", "moved", "has_checkpoint_root", "takes_batches", "claim")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKPOINT_ROOT_FIELD_NUMBER: _ClassVar[int]
    TAKES_BATCHES_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world_size: int
    incarnation: str
    origin: str
    identity: str
    state: StoreState
    epoch: int
    version: Version
    staged: Version
    provisional: bool
    moved: Notice
    has_checkpoint_root: bool
    takes_batches: bool
    claim: WriterClaim
    def __init__(self, rank: _Optional[int] = ..., world_size: _Optional[int] = ..., incarnation: _Optional[str] = ..., origin: _Optional[str] = ..., identity: _Optional[str] = ..., state: _Optional[_Union[StoreState, _Mapping]] = ..., epoch: _Optional[int] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., staged: _Optional[_Union[Version, _Mapping]] = ..., provisional: bool = ..., moved: _Optional[_Union[Notice, _Mapping]] = ..., has_checkpoint_root: bool = ..., takes_batches: bool = ..., claim: _Optional[_Union[WriterClaim, _Mapping]] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("identity", "seed", "tables_json")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TABLES_JSON_FIELD_NUMBER: _ClassVar[int]
    identity: str
    seed: int
    tables_json: str
    def __init__(self, identity: _Optional[str] = ..., seed: _Optional[int] = ..., tables_json: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("header", "with_tables")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WITH_TABLES_FIELD_NUMBER: _ClassVar[int]
    header: Header
    with_tables: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., with_tables: bool = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("version", "clock", "own_clock", "tables", "device", "memory", "max_memory", "staged")
    class Table(_message.Message):
        __slots__ = ("rows", "bytes", "pending", "evicted", "expired", "rejected", "backend", "spilled_bytes", "cache_hits", "cache_misses")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        PENDING_FIELD_NUMBER: _ClassVar[int]
        EVICTED_FIELD_NUMBER: _ClassVar[int]
        EXPIRED_FIELD_NUMBER: _ClassVar[int]
        REJECTED_FIELD_NUMBER: _ClassVar[int]
        BACKEND_FIELD_NUMBER: _ClassVar[int]
        SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
        CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
        CACHE_MISSES_FIELD_NUMBER: _ClassVar[int]
        rows: int
        bytes: int
        pending: int
        evicted: int
        expired: int
        rejected: int
        backend: str
        spilled_bytes: int
        cache_hits: int
        cache_misses: int
        def __init__(self, rows: _Optional[int] = ..., bytes: _Optional[int] = ..., pending: _Optional[int] = ..., evicted: _Optional[int] = ..., expired: _Optional[int] = ..., rejected: _Optional[int] = ..., backend: _Optional[str] = ..., spilled_bytes: _Optional[int] = ..., cache_hits: _Optional[int] = ..., cache_misses: _Optional[int] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StatusReply.Table
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StatusReply.Table, _Mapping]] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    OWN_CLOCK_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    version: Version
    clock: int
    own_clock: bool
    tables: _containers.MessageMap[str, StatusReply.Table]
    device: str
    memory: int
    max_memory: int
    staged: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., clock: _Optional[int] = ..., own_clock: bool = ..., tables: _Optional[_Mapping[str, StatusReply.Table]] = ..., device: _Optional[str] = ..., memory: _Optional[int] = ..., max_memory: _Optional[int] = ..., staged: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("header", "tables", "missing", "dtype")
    class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INITIAL: _ClassVar[LookupRequest.Missing]
        ZEROS: _ClassVar[LookupRequest.Missing]
        NO_ROWS: _ClassVar[LookupRequest.Missing]
    INITIAL: LookupRequest.Missing
    ZEROS: LookupRequest.Missing
    NO_ROWS: LookupRequest.Missing
    class Table(_message.Message):
        __slots__ = ("name", "ids")
        NAME_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        name: str
        ids: Array
        def __init__(self, name: _Optional[str] = ..., ids: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    tables: _containers.RepeatedCompositeFieldContainer[LookupRequest.Table]
    missing: LookupRequest.Missing
    dtype: Array.DType
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[LookupRequest.Table, _Mapping]]] = ..., missing: _Optional[_Union[LookupRequest.Missing, str]] = ..., dtype: _Optional[_Union[Array.DType, str]] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("version", "tables")
    class Table(_message.Message):
        __slots__ = ("name", "rows", "found")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        FOUND_FIELD_NUMBER: _ClassVar[int]
        name: str
        rows: Array
        found: Array
        def __init__(self, name: _Optional[str] = ..., rows: _Optional[_Union[Array, _Mapping]] = ..., found: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    version: Version
    tables: _containers.RepeatedCompositeFieldContainer[LookupReply.Table]
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[LookupReply.Table, _Mapping]]] = ...) -> None: ...

class BatchLookupRequest(_message.Message):
    __slots__ = ("header", "batch", "missing", "dtype", "region", "again")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    AGAIN_FIELD_NUMBER: _ClassVar[int]
    header: Header
    batch: Batch
    missing: LookupRequest.Missing
    dtype: Array.DType
    region: RegionUse
    again: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., missing: _Optional[_Union[LookupRequest.Missing, str]] = ..., dtype: _Optional[_Union[Array.DType, str]] = ..., region: _Optional[_Union[RegionUse, _Mapping]] = ..., again: bool = ...) -> None: ...

class BatchLookupReply(_message.Message):
    __slots__ = ("rows", "padding", "version", "found", "shared_bytes")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    padding: bytes
    version: Version
    found: bytes
    shared_bytes: int
    def __init__(self, rows: _Optional[bytes] = ..., padding: _Optional[bytes] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., found: _Optional[bytes] = ..., shared_bytes: _Optional[int] = ...) -> None: ...

class DumpRequest(_message.Message):
    __slots__ = ("header", "table", "buckets", "since", "for_save")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    FOR_SAVE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    table: str
    buckets: BucketRange
    since: int
    for_save: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., table: _Optional[str] = ..., buckets: _Optional[_Union[BucketRange, _Mapping]] = ..., since: _Optional[int] = ..., for_save: bool = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("header", "path", "since", "parent")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    header: Header
    path: str
    since: int
    parent: str
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., path: _Optional[str] = ..., since: _Optional[int] = ..., parent: _Optional[str] = ...) -> None: ...

class FileEntry(_message.Message):
    __slots__ = ("name", "size", "checked_bytes", "checksum")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    checked_bytes: int
    checksum: str
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., checked_bytes: _Optional[int] = ..., checksum: _Optional[str] = ...) -> None: ...

class DigestRequest(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("table", "ids", "usage", "weights", "state", "pending", "counters", "whole")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Array
    usage: Array
    weights: Array
    state: Array
    pending: Array
    counters: Array
    whole: Array
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Array, _Mapping]] = ..., usage: _Optional[_Union[Array, _Mapping]] = ..., weights: _Optional[_Union[Array, _Mapping]] = ..., state: _Optional[_Union[Array, _Mapping]] = ..., pending: _Optional[_Union[Array, _Mapping]] = ..., counters: _Optional[_Union[Array, _Mapping]] = ..., whole: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class DumpReply(_message.Message):
    __slots__ = ("head", "chunk", "digests", "file")
    class Size(_message.Message):
        __slots__ = ("rows", "pending")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        PENDING_FIELD_NUMBER: _ClassVar[int]
        rows: int
        pending: int
        def __init__(self, rows: _Optional[int] = ..., pending: _Optional[int] = ...) -> None: ...
    class Head(_message.Message):
        __slots__ = ("version", "state", "sizes")
        class SizesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: DumpReply.Size
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[DumpReply.Size, _Mapping]] = ...) -> None: ...
        VERSION_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        version: Version
        state: StoreState
        sizes: _containers.MessageMap[str, DumpReply.Size]
        def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., state: _Optional[_Union[StoreState, _Mapping]] = ..., sizes: _Optional[_Mapping[str, DumpReply.Size]] = ...) -> None: ...
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    head: DumpReply.Head
    chunk: Chunk
    digests: bytes
    file: FileEntry
    def __init__(self, head: _Optional[_Union[DumpReply.Head, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., digests: _Optional[bytes] = ..., file: _Optional[_Union[FileEntry, _Mapping]] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("header", "writer")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    writer: str
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., writer: _Optional[str] = ...) -> None: ...

class Seat(_message.Message):
    __slots__ = ("rank", "trainers", "wait_seconds")
    RANK_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    trainers: int
    wait_seconds: float
    def __init__(self, rank: _Optional[int] = ..., trainers: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("header", "version", "kind", "clock", "changes", "seat", "refusal", "more")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[PrepareRequest.Kind]
        UPDATE: _ClassVar[PrepareRequest.Kind]
        ASSIGN: _ClassVar[PrepareRequest.Kind]
        REMOVE: _ClassVar[PrepareRequest.Kind]
    KIND_UNSPECIFIED: PrepareRequest.Kind
    UPDATE: PrepareRequest.Kind
    ASSIGN: PrepareRequest.Kind
    REMOVE: PrepareRequest.Kind
    class Change(_message.Message):
        __slots__ = ("table", "ids", "values", "counts", "state", "lr", "momentum")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        COUNTS_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        LR_FIELD_NUMBER: _ClassVar[int]
        MOMENTUM_FIELD_NUMBER: _ClassVar[int]
        table: str
        ids: Array
        values: Array
        counts: Array
        state: Array
        lr: float
        momentum: float
        def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Array, _Mapping]] = ..., values: _Optional[_Union[Array, _Mapping]] = ..., counts: _Optional[_Union[Array, _Mapping]] = ..., state: _Optional[_Union[Array, _Mapping]] = ..., lr: _Optional[float] = ..., momentum: _Optional[float] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    version: Version
    kind: PrepareRequest.Kind
    clock: int
    changes: _containers.RepeatedCompositeFieldContainer[PrepareRequest.Change]
    seat: Seat
    refusal: str
    more: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., kind: _Optional[_Union[PrepareRequest.Kind, str]] = ..., clock: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[PrepareRequest.Change, _Mapping]]] = ..., seat: _Optional[_Union[Seat, _Mapping]] = ..., refusal: _Optional[str] = ..., more: bool = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("rows", "padding", "header", "version", "kind", "clock", "seat", "refusal", "more", "batch", "dtype", "counts", "lr", "momentum", "state_dims", "state", "region", "shared_bytes", "commit")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    STATE_DIMS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    padding: bytes
    header: Header
    version: Version
    kind: PrepareRequest.Kind
    clock: int
    seat: Seat
    refusal: str
    more: bool
    batch: Batch
    dtype: Array.DType
    counts: bytes
    lr: bytes
    momentum: bytes
    state_dims: bytes
    state: bytes
    region: RegionUse
    shared_bytes: int
    commit: bool
    def __init__(self, rows: _Optional[bytes] = ..., padding: _Optional[bytes] = ..., header: _Optional[_Union[Header, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., kind: _Optional[_Union[PrepareRequest.Kind, str]] = ..., clock: _Optional[int] = ..., seat: _Optional[_Union[Seat, _Mapping]] = ..., refusal: _Optional[str] = ..., more: bool = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., dtype: _Optional[_Union[Array.DType, str]] = ..., counts: _Optional[bytes] = ..., lr: _Optional[bytes] = ..., momentum: _Optional[bytes] = ..., state_dims: _Optional[bytes] = ..., state: _Optional[bytes] = ..., region: _Optional[_Union[RegionUse, _Mapping]] = ..., shared_bytes: _Optional[int] = ..., commit: bool = ...) -> None: ...

class PrepareReply(_message.Message):
    __slots__ = ("committed", "rejected")
    class RejectedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    committed: bool
    rejected: _containers.ScalarMap[str, int]
    def __init__(self, committed: bool = ..., rejected: _Optional[_Mapping[str, int]] = ...) -> None: ...

class MeasureReply(_message.Message):
    __slots__ = ("squares",)
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    squares: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, squares: _Optional[_Iterable[float]] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("header", "seat", "topic", "nonce", "note")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    seat: Seat
    topic: str
    nonce: str
    note: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., seat: _Optional[_Union[Seat, _Mapping]] = ..., topic: _Optional[str] = ..., nonce: _Optional[str] = ..., note: _Optional[bytes] = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("notes",)
    NOTES_FIELD_NUMBER: _ClassVar[int]
    notes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, notes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("head", "chunk", "end")
    class Head(_message.Message):
        __slots__ = ("header", "version", "state", "allow_drop")
        HEADER_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        ALLOW_DROP_FIELD_NUMBER: _ClassVar[int]
        header: Header
        version: Version
        state: StoreState
        allow_drop: bool
        def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., state: _Optional[_Union[StoreState, _Mapping]] = ..., allow_drop: bool = ...) -> None: ...
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    head: RestoreRequest.Head
    chunk: Chunk
    end: Done
    def __init__(self, head: _Optional[_Union[RestoreRequest.Head, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., end: _Optional[_Union[Done, _Mapping]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("head", "path", "checksum")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    head: RestoreRequest.Head
    path: str
    checksum: str
    def __init__(self, head: _Optional[_Union[RestoreRequest.Head, _Mapping]] = ..., path: _Optional[str] = ..., checksum: _Optional[str] = ...) -> None: ...

class TablesRequest(_message.Message):
    __slots__ = ("header", "version", "tables_json", "dropped", "allow_drop")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_JSON_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    ALLOW_DROP_FIELD_NUMBER: _ClassVar[int]
    header: Header
    version: Version
    tables_json: str
    dropped: _containers.RepeatedScalarFieldContainer[str]
    allow_drop: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., tables_json: _Optional[str] = ..., dropped: _Optional[_Iterable[str]] = ..., allow_drop: bool = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class RecordsRequest(_message.Message):
    __slots__ = ("header", "table", "ids", "top", "buckets", "counts")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    header: Header
    table: str
    ids: Array
    top: int
    buckets: BucketRange
    counts: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., table: _Optional[str] = ..., ids: _Optional[_Union[Array, _Mapping]] = ..., top: _Optional[int] = ..., buckets: _Optional[_Union[BucketRange, _Mapping]] = ..., counts: bool = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class CommitReply(_message.Message):
    __slots__ = ("rejected",)
    class RejectedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    rejected: _containers.ScalarMap[str, int]
    def __init__(self, rejected: _Optional[_Mapping[str, int]] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("header", "version")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    header: Header
    version: Version
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class BeginMoveRequest(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class BeginMoveReply(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    def __init__(self, ticket: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ("header", "pause_seconds", "seconds")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    header: Header
    pause_seconds: float
    seconds: float
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., pause_seconds: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class ReceiveRequest(_message.Message):
    __slots__ = ("incarnation", "identity", "source", "writer", "ticket", "number", "state", "chunk", "version")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    identity: str
    source: str
    writer: str
    ticket: int
    number: int
    state: StoreState
    chunk: Chunk
    version: Version
    def __init__(self, incarnation: _Optional[str] = ..., identity: _Optional[str] = ..., source: _Optional[str] = ..., writer: _Optional[str] = ..., ticket: _Optional[int] = ..., number: _Optional[int] = ..., state: _Optional[_Union[StoreState, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("header", "notice", "ticket", "tables")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    header: Header
    notice: Notice
    ticket: int
    tables: int
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., ticket: _Optional[int] = ..., tables: _Optional[int] = ...) -> None: ...

class MoveReply(_message.Message):
    __slots__ = ("switched",)
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    switched: bool
    def __init__(self, switched: bool = ...) -> None: ...
