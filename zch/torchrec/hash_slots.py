"""What the places of a hash-ZCH table's identities tell. Each bucket is probed in a circle."""

import numpy as np

from zch.core.native import Int64s


def are_whole_ids(ids: Int64s, slots: Int64s, size: int, buckets: int) -> bool:
    """Whether each lies in its own bucket, as what is left of an ID after routing would not.

    The bucket is the ID's remainder; or with an input_hash_size, which is not saved, its range.
    """
    remainders, places = ids % buckets, slots * buckets // size
    if size % buckets:  # Buckets of several sizes, which are not saved either.
        return bool((np.diff(remainders) >= 0).all())
    by_id = np.argsort(ids)
    return bool((remainders == places).all() or (np.diff(places[by_id]) >= 0).all())


def first_probed(slots: Int64s, bucket_size: int) -> int:
    """Of one ID's slots, in ascending order. Probing is short, so it skipped the widest gap."""
    return int(slots[np.diff(slots, prepend=slots[-1] - bucket_size).argmax()])
