from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GatewayLookupRequest(_message.Message):
    __slots__ = ("features", "missing")
    class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[GatewayLookupRequest.Pooling]
        SUM: _ClassVar[GatewayLookupRequest.Pooling]
        MEAN: _ClassVar[GatewayLookupRequest.Pooling]
        MAX: _ClassVar[GatewayLookupRequest.Pooling]
    NONE: GatewayLookupRequest.Pooling
    SUM: GatewayLookupRequest.Pooling
    MEAN: GatewayLookupRequest.Pooling
    MAX: GatewayLookupRequest.Pooling
    class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INITIAL: _ClassVar[GatewayLookupRequest.Missing]
        ZEROS: _ClassVar[GatewayLookupRequest.Missing]
    INITIAL: GatewayLookupRequest.Missing
    ZEROS: GatewayLookupRequest.Missing
    class Feature(_message.Message):
        __slots__ = ("table", "ids", "texts", "pooling", "lengths", "weights", "padding_idx")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        TEXTS_FIELD_NUMBER: _ClassVar[int]
        POOLING_FIELD_NUMBER: _ClassVar[int]
        LENGTHS_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        PADDING_IDX_FIELD_NUMBER: _ClassVar[int]
        table: str
        ids: _containers.RepeatedScalarFieldContainer[int]
        texts: _containers.RepeatedScalarFieldContainer[str]
        pooling: GatewayLookupRequest.Pooling
        lengths: _containers.RepeatedScalarFieldContainer[int]
        weights: _containers.RepeatedScalarFieldContainer[float]
        padding_idx: int
        def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ..., pooling: _Optional[_Union[GatewayLookupRequest.Pooling, str]] = ..., lengths: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[float]] = ..., padding_idx: _Optional[int] = ...) -> None: ...
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    features: _containers.RepeatedCompositeFieldContainer[GatewayLookupRequest.Feature]
    missing: GatewayLookupRequest.Missing
    def __init__(self, features: _Optional[_Iterable[_Union[GatewayLookupRequest.Feature, _Mapping]]] = ..., missing: _Optional[_Union[GatewayLookupRequest.Missing, str]] = ...) -> None: ...

class GatewayLookupReply(_message.Message):
    __slots__ = ("step", "features")
    class Feature(_message.Message):
        __slots__ = ("dim", "values", "found")
        DIM_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        FOUND_FIELD_NUMBER: _ClassVar[int]
        dim: int
        values: _containers.RepeatedScalarFieldContainer[float]
        found: _containers.RepeatedScalarFieldContainer[bool]
        def __init__(self, dim: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., found: _Optional[_Iterable[bool]] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    step: int
    features: _containers.RepeatedCompositeFieldContainer[GatewayLookupReply.Feature]
    def __init__(self, step: _Optional[int] = ..., features: _Optional[_Iterable[_Union[GatewayLookupReply.Feature, _Mapping]]] = ...) -> None: ...

class GatewayTablesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GatewayTablesReply(_message.Message):
    __slots__ = ("step", "tables")
    class Table(_message.Message):
        __slots__ = ("name", "dim")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        name: str
        dim: int
        def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    step: int
    tables: _containers.RepeatedCompositeFieldContainer[GatewayTablesReply.Table]
    def __init__(self, step: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[GatewayTablesReply.Table, _Mapping]]] = ...) -> None: ...
