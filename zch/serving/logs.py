"""A server's log: one JSON object per line, on stderr."""

import json
import logging
import time
from collections.abc import Hashable
from datetime import UTC, datetime
from typing import Any

_REPEAT_SECONDS = 10.0

_log = logging.getLogger("zch.server")
_last_logged: dict[Hashable, float] = {}


class _JsonLines(logging.Formatter):
    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self._rank = {} if rank is None else {"rank": rank}

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._rank,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(rank: int | None, level: str) -> None:
    """Also formats what libraries log, though only from warnings up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(rank))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _log.setLevel(level.upper())


def event(level: int, name: str, *, error: BaseException | None = None, **fields: Any) -> None:
    _log.log(level, name, exc_info=error, extra={"fields": fields})


def refusal(level: int, method: str, code: str, reason: str, peer: str) -> None:
    """Repeats are dropped, so that no caller can flood the log. A worker's metrics count all."""
    now, kind = time.monotonic(), (method, code)
    if now - _last_logged.get(kind, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
        _last_logged[kind] = now
        event(level, "call refused", method=method, code=code, reason=reason, peer=peer)
