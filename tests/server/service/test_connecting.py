"""What `connect` accepts, adopts and refuses."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import PATIENCE, free_ports
from service_helpers import SEED, TABLES, count_up, tallies

import zch
from zch.client.session import Session


def test_addresses_in_any_order_or_in_one_text(store, addresses, closing):
    count_up(store)
    for given in (addresses[::-1], ", ".join(addresses[1:] + addresses[:1])):
        other = closing(zch.connect(given))
        assert (other.seed, other.tables, other.digest()) == (SEED, store.tables, store.digest())
        assert tallies(other) == [1]


@pytest.mark.parametrize("given", [[], "", "host", ["a:0"], ["a:65536"], ["unix:/a"], [5], None])
def test_malformed_addresses(given):
    with pytest.raises(zch.InvalidInput, match="address"):
        zch.connect(given)


def test_a_missing_or_repeated_worker(addresses):
    with pytest.raises(zch.InvalidInput, match=r"ranks \[1\] are missing"):
        zch.connect(addresses[::2])
    with pytest.raises(zch.InvalidInput, match="duplicated"):
        zch.connect([*addresses, addresses[0]])
    silent = f"127.0.0.1:{free_ports(1)}"
    with pytest.raises(zch.Unavailable, match=silent):
        zch.connect([silent], timeout=0.2)


def test_workers_of_other_stores(addresses, start_workers, closing):
    others, (lone,) = start_workers(3).addresses, start_workers(1).addresses
    with pytest.raises(zch.InvalidInput, match="rank 2 is duplicated"):
        zch.connect([*addresses, others[2]])
    with pytest.raises(zch.InvalidInput, match="world size"):
        zch.connect([*addresses[1:], lone])
    for _ in ("while empty", "once opened"):
        with pytest.raises(zch.OutOfStep, match=others[2]):
            zch.connect([*addresses[:2], others[2]])
        assert closing(zch.connect(others, TABLES, seed=1)).seed == 1


def test_workers_from_different_checkpoints(embedded, start_workers, tmp_path):
    embedded.save(tmp_path / "ckpt")
    loaded, empty = start_workers(2, checkpoint=tmp_path / "ckpt"), start_workers(2)
    with pytest.raises(zch.OutOfStep, match="same checkpoint"):
        zch.connect([loaded.addresses[0], empty.addresses[1]])


def test_a_differing_table_or_seed_creates_nothing(addresses, closing):
    new = zch.Table("new", dim=4)
    with pytest.raises(zch.InvalidInput, match=r"'one'.*dim"):
        zch.connect(addresses, [new, dataclasses.replace(TABLES[1], dim=2)])
    with pytest.raises(zch.InvalidInput, match=f"seed={SEED}"):
        zch.connect(addresses, [new], seed=SEED + 1)
    assert "new" not in closing(zch.connect(addresses)).tables


def test_a_new_table_and_a_new_learning_rate(addresses, reader, closing):
    faster = dataclasses.replace(TABLES[0], optimizer=zch.optim.SGD(lr=4.0))
    count_up(closing(zch.connect(addresses, [faster, zch.Table("new", dim=4)])))
    assert reader.lookup({"new": [1]})["new"].shape == (1, 4)
    assert tallies(reader) == [4]


def test_concurrent_connects_agree(start_workers, closing):
    addresses, together = start_workers(2).addresses, threading.Barrier(6)

    def connect(number):
        together.wait(PATIENCE)
        return zch.connect(addresses, [TABLES[0], zch.Table(f"own{number}", dim=1)], seed=3)

    with ThreadPoolExecutor(6) as pool:
        stores = [closing(store) for store in pool.map(connect, range(6))]
    count_up(stores[0])
    assert [tallies(store) for store in stores] == [[1]] * 6
    assert len({store.digest() for store in stores}) == 1
    assert len(closing(zch.connect(addresses)).tables) == 7


def test_a_client_without_a_seed_adopts_that_of_a_faster_one(start_workers, closing, monkeypatch):
    addresses, real = start_workers(1).addresses, Session.ranked

    def overtaken(session):
        infos = real(session)
        monkeypatch.undo()
        zch.connect(addresses, TABLES, seed=SEED).close()
        return infos

    monkeypatch.setattr(Session, "ranked", overtaken)
    assert closing(zch.connect(addresses)).seed == SEED
