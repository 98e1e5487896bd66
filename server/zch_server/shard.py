"""A local shard whose worker can see its figures."""

import secrets

from zch.shard.interface import Header, Status
from zch.shard.local import LocalShard

_OWN_IDENTITY = secrets.token_hex(16)


class WorkerShard(LocalShard):
    def own_status(self) -> Status | None:
        """Needs no identity, as a loaded shard has none until a client connects."""
        info = self.describe()
        if info.state is None:
            return None
        return self.status(Header(_OWN_IDENTITY, 0, info.version), with_tables=True)

    def _check_identity(self, identity: str) -> None:
        if identity is not _OWN_IDENTITY:
            super()._check_identity(identity)
