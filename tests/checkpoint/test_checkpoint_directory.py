"""A checkpoint shares its directory with users' files, readers and other writers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint_support import EXTRA, contents, digest_at, litter, shard_paths, small_store

import zch
from zch.checkpoint import commit
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard, verify


def test_users_files_stay_even_if_they_look_like_ours(tmp_path):
    store = small_store()
    store.save(tmp_path, extra=EXTRA)
    names = {"model.safetensors", "a.tmp", "shard-000-of-002-0123456789abcdef.safetensors"}
    for name in names:
        shutil.copy(shard_paths(tmp_path)[0], tmp_path / name)
    store.save(tmp_path)
    reshard(tmp_path, 3)
    assert litter(tmp_path) == names
    assert zch.load_extra(tmp_path) is None


@pytest.mark.parametrize("text", ['{"name": "my app"}', "[]", "", "not JSON"])
def test_a_foreign_manifest_is_not_overwritten(tmp_path, text):
    store, foreign = small_store(), tmp_path / "foreign"
    store.save(tmp_path / "ours")
    foreign.mkdir()
    (foreign / "manifest.json").write_text(text)
    for write in (store.save, lambda out: reshard(tmp_path / "ours", 3, out)):
        with pytest.raises(zch.CheckpointError, match=r"nothing was written.*manifest\.json"):
            write(foreign)
    assert contents(foreign) == {"manifest.json": text.encode()}


def test_a_dangling_link_named_like_the_manifest_stays(tmp_path):
    (tmp_path / "manifest.json").symlink_to("not mounted")
    with pytest.raises(zch.CheckpointError, match="nothing was written"):
        small_store().save(tmp_path)
    assert (tmp_path / "manifest.json").is_symlink()


def test_a_second_writer_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "_LOCK_WAIT_SECONDS", 0.2)
    store = small_store()
    store.save(tmp_path)
    with commit.drafting(tmp_path), pytest.raises(zch.CheckpointError, match="another save"):
        small_store(steps=3).save(tmp_path)
    assert digest_at(tmp_path) == store.digest()


def test_a_reader_keeps_its_files_until_a_later_save(tmp_path):
    old, new = small_store(), small_store(steps=3)
    old.save(tmp_path, extra=EXTRA)
    with open_checkpoint(tmp_path) as opened:
        new.save(tmp_path)
        assert digest_at(tmp_path) == new.digest()
        verify(opened)
        assert opened.digest() == old.digest()
    new.save(tmp_path)
    assert not litter(tmp_path)


def test_loads_beside_two_savers_see_whole_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "_LOCK_WAIT_SECONDS", 200)
    stores = [small_store(steps=2, world_size=2), small_store(steps=3, world_size=3)]
    digests = [store.digest() for store in stores]
    stores[0].save(tmp_path, extra=0)

    def keep_saving(number):
        for _ in range(15):
            stores[number].save(tmp_path, extra=number)

    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(keep_saving, number) for number in (0, 1)]
        while not all(saver.done() for saver in savers):
            assert digest_at(tmp_path) in digests
    for saver in savers:
        saver.result()
    assert digest_at(tmp_path) == digests[zch.load_extra(tmp_path)]
    stores[0].save(tmp_path)
    assert not litter(tmp_path)
