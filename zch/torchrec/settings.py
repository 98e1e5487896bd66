"""What to do instead of each option of TorchRec's own modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from zch.errors import InvalidInput

_EVICTION = 'pass eviction="lru", "lfu" or None'
_ANY_ID = "leave it out: every 64-bit ID is valid, and is used as it is"
_SHARDING = "leave it out: there are always 768 buckets, and TorchRec's sharder divides them"
_ADMISSION = "leave it out: each ID gets its slot on first sight. zch.Table has min_count"
_UNKNOWN = "leave it out: in eval mode an unknown ID reads a row that no ID owns"
_READ_ONLY = "leave it out, and call eval() to look up without admitting"
_INSTEAD = {
    **dict.fromkeys(("eviction_policy", "eviction_policy_name", "eviction_config"), _EVICTION),
    **dict.fromkeys(("input_hash_size", "input_hash_func", "mch_size", "mch_hash_func"), _ANY_ID),
    **dict.fromkeys(("total_num_buckets", "buckets", "start_bucket", "end_bucket"), _SHARDING),
    **dict.fromkeys(("output_segments", "output_global_offset"), _SHARDING),
    **dict.fromkeys(("eviction_interval", "opt_in_prob", "percent_reserved_slots"), _ADMISSION),
    **dict.fromkeys(("disable_fallback", "no_bag", "max_probe"), _UNKNOWN),
    **dict.fromkeys(("is_inference", "read_only_suffix", "enable_per_feature_lookups"), _READ_ONLY),
}


def refuse_options(positional: Sequence[Any], named: Mapping[str, Any]) -> None:
    if positional:
        raise InvalidInput(
            "ZchManagedCollisionModule takes only zch_size and device by position; leave out the "
            f"others, and {_EVICTION}"
        )
    if named:
        fixes = (
            f"{name} ({_INSTEAD.get(name, 'leave it out: the options are eviction and name')})"
            for name in named
        )
        raise InvalidInput(f"ZchManagedCollisionModule does not support {'; nor '.join(fixes)}")
