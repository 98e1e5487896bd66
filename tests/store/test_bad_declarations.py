"""A bad table, optimizer or option is refused where it is declared, by name."""

import re
from math import inf, nan

import pytest

import zch
from zch import Store, Table, init, optim

ONE = [Table("t", 1)]
DECLARATIONS = [
    (lambda: Table("", 1), "name must be 1 to 256 printable"),
    (lambda: Table("a\0b", 1), "name must be"),
    (lambda: Table("t", 0), "'t': dim must be an integer from 1 to 16,384, not 0"),
    (lambda: Table("t", 16_385), "dim must be"),
    (lambda: Table("t", 4.0), "dim must be"),
    (lambda: Table("t", True), "dim must be"),
    (lambda: Table("t", 1, capacity=-1), "capacity must be"),
    (lambda: Table("t", 1, capacity=10**12 + 1), "capacity must be"),
    (lambda: Table("t", 1, ttl=0), "ttl must be"),
    (lambda: Table("t", 1, min_count=None), "min_count must be"),
    (lambda: Table("t", 1, eviction="fifo"), "eviction must be one of 'lru', 'lfu', None"),
    (lambda: Table("t", 1, optimizer=optim.SGD), "optimizer must be a value such as"),
    (lambda: Table("t", 1, init="zeros"), "init must be a value such as"),
    (lambda: optim.SGD(lr=-0.1), "SGD's lr must be"),
    (lambda: optim.SGD(lr="0.1"), "SGD's lr must be"),
    (lambda: optim.SGD(momentum=1), "momentum must be a finite number, at least 0 and below 1"),
    (lambda: optim.Adagrad(eps=0), "Adagrad's eps must be"),
    (lambda: optim.RowwiseAdagrad(lr=1e39), "lr must be a finite number"),
    (lambda: optim.Adam(betas=0.9), "betas must be two numbers"),
    (lambda: optim.Adam(betas=(0.9, 1)), "betas must be"),
    (lambda: optim.AdamW(weight_decay=nan), "weight_decay must be"),
    (lambda: init.Uniform(1, 0), "high must be a finite number, at least 1"),
    (lambda: init.Normal(std=-1), "std must be"),
    (lambda: init.Normal(mean=inf), "mean must be"),
    (lambda: Store(ONE, world_size=5), "5 does not divide 768; use 4 or 6"),
    (lambda: Store(ONE, world_size=100), "use 96 or 128"),
    (lambda: Store(ONE, world_size=0), "use 1"),
    (lambda: Store(ONE, world_size=1024), "use 768"),
    (lambda: Store(ONE, world_size=2.0), "world size must be an integer"),
    (lambda: Store(ONE, seed=2**64), "seed must be"),
    (lambda: Store(ONE * 2), "two tables are named 't'"),
    (lambda: Store(ONE[0]), "must be a list of zch.Table"),
    (lambda: Store(Table(str(n), 1) for n in range(10**9)), "at most 10,000 tables"),
    (lambda: zch.ManagedCollisionHash(0), "capacity must be"),
    (lambda: zch.ManagedCollisionHash(2**31), "capacity must be"),
    (lambda: zch.ManagedCollisionHash(1, "fifo"), "eviction must be"),
    (lambda: zch.ids_of("abc"), "write ids_of(['abc'])"),
    (lambda: zch.ids_of(["a", nan]), "key 1 is nan"),
]


@pytest.mark.parametrize(("declare", "cause"), DECLARATIONS, ids=[c for _, c in DECLARATIONS])
def test_the_cause_is_named(declare, cause):
    with pytest.raises(zch.InvalidInput, match=re.escape(cause)):
        declare()
