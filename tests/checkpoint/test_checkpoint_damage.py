"""A damaged file is named, and is never read as if it were whole."""

import json
import random

import pytest
from checkpoint_support import EXTRA, contents, digest_at, manifest_of, refusal_of, small_store

import zch
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard, verify

PATTERNS = ["manifest.json", "shard-000-*", "shard-001-*", "extra-*"]


@pytest.fixture
def path(tmp_path):
    small_store().save(tmp_path, extra=EXTRA)
    return tmp_path


def verify_at(path):
    with open_checkpoint(path) as checkpoint:
        verify(checkpoint)


def assert_all_name(file, reason=""):
    path, live = file.parent, small_store(steps=1)
    before = contents(path), live.digest()
    calls = [zch.Store.load, live.restore, verify_at, lambda path: reshard(path, 3)]
    for call in calls if file.name.startswith("shard") else [*calls, zch.load_extra]:
        with pytest.raises(zch.CheckpointError, match=f"{file.name} .*{reason}"):
            call(path)
    assert (contents(path), live.digest()) == before


def regions(file):
    data = file.read_bytes()
    if file.suffix == ".json":
        return [range(start, min(start + 100, len(data))) for start in range(0, len(data), 100)]
    end = 8 + int.from_bytes(data[:8], "little")
    tensors = [entry.get("data_offsets") for entry in json.loads(data[8:end]).values()]
    spans = [range(end + start, end + stop) for start, stop in filter(None, tensors)]
    return [range(8), range(8, end), range(end - 1, end), *spans, range(len(data) - 1, len(data))]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_flipped_bit_in_any_region(path, pattern):
    (file,) = path.glob(pattern)
    whole, chance = file.read_bytes(), random.Random(pattern)
    for region in regions(file) * 2:
        data = bytearray(whole)
        data[chance.choice(region)] ^= 1 << chance.randrange(8)
        if file.suffix == ".json" and data.replace(b"E-", b"e-") == whole:
            continue  # 1E-08 is still the same number.
        file.write_bytes(data)
        assert_all_name(file)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_file_of_another_length_or_none(path, pattern):
    (file,) = path.glob(pattern)
    whole = file.read_bytes()
    for data in (b"", whole[:7], whole[: len(whole) // 2], whole[:-2], whole + b"\0"):
        file.write_bytes(data)
        assert_all_name(file, "damaged")
    file.unlink()
    assert_all_name(file, "missing")


def test_a_newer_version_asks_for_an_upgrade(path):
    (path / "manifest.json").write_text(json.dumps({**manifest_of(path), "format_version": 3}))
    assert_all_name(path / "manifest.json", "version 3.*upgrade zch")
    with pytest.raises(zch.CheckpointError, match="upgrade zch"):
        small_store().save(path)


def test_an_edited_manifest_points_to_the_command(path):
    (path / "manifest.json").write_text(json.dumps({**manifest_of(path), "world_size": 16}))
    assert_all_name(path / "manifest.json", "edited.*zch-reshard")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_only_reformatted_is_whole(path, encoding):
    text = json.dumps(manifest_of(path), indent="\t", sort_keys=True)
    (path / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert digest_at(path) == small_store().digest()


@pytest.mark.parametrize("pattern", ["manifest.json", "shard-001-*", "extra-*"])
def test_commands_print_one_message(path, pattern):
    (file,) = path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    for command in (["zch", "verify"], ["zch", "inspect"], ["zch-reshard", "--to-world-size=3"]):
        assert refusal_of(*command, path).startswith(f"Error: {file} is damaged")
