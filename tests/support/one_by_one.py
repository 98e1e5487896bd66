"""A transport over shards or replicas of this process, each with its own lock, as workers have."""

from zch.core.rows import NOTHING_FOUND, Found, HostRows
from zch.shard.interface import LookupReply
from zch.transport.transport import Lookup, Transport


class OneByOne(Transport):
    checks_values = False

    def copied_rows(self, shard, header, share, missing):
        with shard.reading(header):
            version, (rows, flags) = shard.lookup(header, share, missing)
            return LookupReply(version, Found(HostRows(rows.flat()), flags))

    def lookup(self, batch, missing, placing=False):
        shares = dict(zip(self.shards, batch.shares, strict=True))
        owners = [shard for shard, share in shares.items() if share.size]
        replies = self.read(lambda s, h: self.copied_rows(s, h, shares[s], missing), owners)
        found = {shard: reply.found for shard, reply in zip(owners, replies, strict=True)}
        version = replies[0].version if replies else self.position.version
        return Lookup(batch, version, [found.get(shard, NOTHING_FOUND) for shard in self.shards])

    def prepare(self, header, parts):
        pairs = list(zip(self.shards, parts, strict=True))
        self.each(lambda pair: pair[0].prepare(header, pair[1]), pairs)

    def commit(self, header):
        return self.each(lambda shard: shard.commit(header))
