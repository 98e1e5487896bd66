"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readme_trains_saves_and_connects(tmp_path, monkeypatch, start_workers):
    monkeypatch.chdir(tmp_path)
    embedded, connected = snippets(ROOT / "README.md")
    names = {}
    exec(embedded, names)
    digest, addresses = names["store"].digest(), start_workers(2, checkpoint="ckpt").addresses
    own_workers, replaced = re.subn(r'"127\.0\.0\.1:[^"]*"', repr(addresses), connected)
    assert replaced == 1
    exec(own_workers, names)
    with names["store"] as store:
        assert (store.world_size, store.step, store.digest()) == (2, 1, digest)


def test_the_training_page_takes_a_step():
    names = {}
    exec(*snippets(ROOT / "docs" / "training.md"), names)
    assert names["store"].export("item")[0].tolist() == [1, 2, 3, 4, 5, 6]


def test_the_concepts_page_gives_equal_ids_one_slot():
    names = {}
    exec(*snippets(ROOT / "docs" / "concepts.md"), names)
    first, other, again = names["slots"].tolist()
    assert first == again != other


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
