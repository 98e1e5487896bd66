"""The one mapping between our errors and gRPC's status codes, and the channel options."""

import grpc

from zch import errors
from zch.limits import MAX_REPLY_BYTES, MAX_REQUEST_BYTES

_Code = grpc.StatusCode


class TrainersMissing(errors.Unavailable):
    """The worker has given up waiting for the other trainers, so to send again would not help."""


class Forbidden(errors.Unauthorized):
    """The token is valid, but only for reading."""


# Subclasses come before their bases.
_CODES: dict[type[errors.ZchError], grpc.StatusCode] = {
    errors.InvalidInput: _Code.INVALID_ARGUMENT,
    errors.Moved: _Code.OUT_OF_RANGE,
    errors.OutOfStep: _Code.FAILED_PRECONDITION,
    errors.OutOfMemory: _Code.RESOURCE_EXHAUSTED,
    Forbidden: _Code.PERMISSION_DENIED,
    errors.Unauthorized: _Code.UNAUTHENTICATED,
    errors.NotShared: _Code.NOT_FOUND,
    errors.CheckpointError: _Code.DATA_LOSS,
    TrainersMissing: _Code.ABORTED,
    errors.Unavailable: _Code.UNAVAILABLE,
}
_ERRORS = {code: error for error, code in _CODES.items()}
_ERRORS[_Code.PERMISSION_DENIED] = errors.Unauthorized

# These say nothing of what the worker did with the request.
RETRYABLE = frozenset({_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED})

_FRAMING_BYTES = 2**23  # Names and shapes, for the most tables there can be.
WORKER_REQUEST_BYTES = MAX_REQUEST_BYTES + _FRAMING_BYTES
# gRPC carries the message, percent-encoded, in metadata that clients limit to 8 KiB.
_MAX_DETAILS_BYTES = 2000


def channel_options(received_bytes: int) -> tuple[tuple[str, int], ...]:
    return (
        # Pings find a peer that vanished without closing its connection.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", received_bytes),
    )


CLIENT_OPTIONS = channel_options(MAX_REPLY_BYTES + _FRAMING_BYTES)


def details_of(error: errors.ZchError) -> str:
    return str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def code_of(error: errors.ZchError) -> grpc.StatusCode:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), _Code.INTERNAL)


def error_of(code: grpc.StatusCode, message: str) -> errors.ZchError:
    if code == _Code.UNIMPLEMENTED:
        return errors.InvalidInput(f"{message}; it is no zch worker, or an older one to upgrade")
    # After a failure that we do not know, the outcome is unknown too.
    return _ERRORS.get(code, errors.Unavailable)(message)
