from concurrent.futures import ThreadPoolExecutor

import pytest

import zch


@pytest.mark.parametrize(("limit", "message"), [(2.0, "rank 1 has 2.0"), (-1, "trainer 1: .* -1")])
def test_a_bad_max_norm_on_one_rank_raises_on_all(limit, message, start_workers):
    addresses = start_workers(1).addresses

    def clip(rank):
        with (
            zch.connect(addresses, [zch.Table("t", 2)], rank=rank, trainers=2) as store,
            pytest.raises(zch.InvalidInput, match=message),
        ):
            zch.StoreOptimizer(store).clip_grad_norm_([], (1.0, limit)[rank])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(clip, range(2)))


def test_a_learning_rate_is_compared_even_where_it_is_not_used(start_workers):
    addresses = start_workers(1).addresses

    def step(rank):
        with (
            zch.connect(addresses, [zch.Table("t", 1)], rank=rank, trainers=2) as store,
            pytest.raises(zch.InvalidInput, match=r"rank 1 has 0\.5"),
        ):
            store.update({} if rank else {"t": ([1], [[1.0]])}, lr={"t": (0.1, 0.5)[rank]})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, range(2)))
