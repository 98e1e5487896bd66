"""Every block of the manual is run, or is known not to be."""

import contextlib
import re
import tomllib

import pytest
import torch
from manual_commands import NOT_RUN, is_run, own_part, parse, plain
from manual_pages import PAGES, ROOT, blocks, commands, parts, prose, read
from manual_reader import Reader
from manual_scenes import SCENES, bare

# It needs TorchRec, and tests/torchrec_adapter/test_migration_page.py follows it.
FOLLOWED = {
    name: (page, part)
    for page in PAGES
    for name, part in parts(page, SCENES).items()
    if page.name != "migration.md"
}
NOT_CODE = ("", "text")


def not_run(*programs):
    found = [c for page in PAGES for block in blocks(page) for c in commands(block)]
    return [c for c in found if not is_run(c) and plain(c).startswith(programs or "")]


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_reader_can_follow(name, start_workers):
    (page, part), scene = FOLLOWED[name], contextlib.contextmanager(SCENES.get(name, bare))
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())  # `zch train` sets it.
        reader = Reader(page, stack)
        with scene(reader, start_workers):
            reader.follow(part)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_code_hides_from_the_reader(page):
    assert not re.search("```|~~~", prose(page))
    for block in blocks(page):
        assert block.language in ("python", "sh", "console", "toml", *NOT_CODE)
        if block.language in NOT_CODE:
            assert not re.search(r"(?m)^(\$ |zch[ .-]|import |make )", block.text)


def test_every_scene_and_exception_is_in_use():
    assert SCENES.keys() <= FOLLOWED.keys()
    skipped = [plain(command) for command in not_run()]
    assert [start for start in NOT_RUN if not any(c.startswith(start) for c in skipped)] == []


@pytest.mark.parametrize("command", [c for c in not_run() if own_part(c)])
def test_zch_takes_the_flags_of_what_is_not_run(command):
    assert parse(*own_part(command))


def test_make_has_the_targets():
    targets = {plain(command).split()[1] for command in not_run("make")}
    assert targets <= set(re.findall(r"(?m)^([\w-]+):", read(ROOT / "Makefile")))


def test_the_package_has_the_extras():
    extras = re.findall(r"(?:zch|['\"]\.)\[([\w,-]+)\]", "".join(map(read, PAGES)))
    declared = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert {"train"} <= set(",".join(extras).split(",")) <= declared.keys()


def test_docker_and_kubectl_are_given_files_that_exist():
    files = re.findall(r" -f (\S+)", "\n".join(not_run("docker", "kubectl")))
    assert files and [name for name in files if not (ROOT / name).is_file()] == []
