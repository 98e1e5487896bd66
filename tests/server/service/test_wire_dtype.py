"""bfloat16 on the wire rounds lookups and summed gradients, and nothing else."""

import pytest
import torch

import zch

TABLES = [zch.Table("t", 33)]


def rounded(rows):
    return rows.bfloat16().float()


@pytest.mark.parametrize("world_size", [1, 3])
def test_it_gives_the_bits_of_rounding_by_hand(start_workers, world_size):
    generator, by_hand = torch.Generator().manual_seed(0), zch.Store(TABLES)
    with zch.connect(start_workers(world_size).addresses, TABLES, wire_dtype="bfloat16") as store:
        for size in (10, 8000, 300_000):  # Within a message, apart from it, and in a stream.
            ids, grads = torch.arange(size), torch.randn(2, size, 33, generator=generator)
            assert torch.equal(
                store.lookup({"t": ids})["t"], rounded(by_hand.lookup({"t": ids})["t"])
            )
            store.update({"t": (ids.expand(2, size), grads)})
            sums = torch.stack([rounded(grads[0] + grads[1]), torch.zeros(size, 33)])
            by_hand.update({"t": (ids.expand(2, size), sums)})
        exact = torch.randn(5, 33, generator=generator)
        for each in (store, by_hand):
            each.assign("t", range(5), exact)
        assert torch.equal(store.export("t")[1][:5], exact)
        assert store.digest() == by_hand.digest()


def test_the_largest_gradient_stays_finite(start_workers):
    table = zch.Table("t", 1, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())
    with zch.connect(start_workers(1).addresses, [table], wire_dtype="bfloat16") as store:
        store.update({"t": ([1], [[torch.finfo(torch.float32).max]])})
        assert store.export("t")[1].item() == -torch.finfo(torch.bfloat16).max


def test_another_dtype_is_refused_before_dialling(start_workers):
    with pytest.raises(zch.InvalidInput, match=r"wire_dtype.*bfloat16"):
        zch.connect(start_workers(1).addresses, TABLES, wire_dtype="float16")


@pytest.mark.parametrize("terms", [[torch.inf, 0], [3e38, 3e38]])
def test_rounding_hides_no_infinity(addresses, closing, terms):
    store = closing(zch.connect(addresses, wire_dtype="bfloat16"))
    store.update({})
    with pytest.raises(zch.InvalidInput, match="the gradient of ID 7 is not finite"):
        store.update({"one": ([7, 7], torch.tensor(terms)[:, None])})
    assert store.step == 1
