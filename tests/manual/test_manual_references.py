"""What the manual points to exists, and all that is public is in it."""

import ast
import inspect
import re

import click
import pytest
from manual_commands import COMMANDS
from manual_pages import PAGES, ROOT, anchors, code_spans, prose, read

import zch

REFERENCE = ROOT / "docs" / "reference.md"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def flags_of(command):
    own = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    inner = getattr(command, "commands", {}).values()
    return {flag for option in own for flag in option.opts}.union(*map(flags_of, inner))


@every_page
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@every_page
def test_the_paths_in_the_text_exist(page):
    own = ("csrc/", "docker/", "proto/", "requirements/", "scripts/", "server/", "tests/", "zch/")
    paths = [span for span in code_spans(page) if span.startswith(own)]
    assert [path for path in paths if not list(ROOT.glob(path))] == []


@every_page
def test_the_commands_in_the_text_have_their_flags(page):
    for span in code_spans(page):
        if match := re.match(r"(zch [a-z-]+|zch-server|zch-reshard)( .*|$)", span):
            assert set(re.findall(r" (--[a-z-]+)", match[2])) <= flags_of(COMMANDS[match[1]]), span


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links(readme)}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_documented(name):
    assert name in code_spans(REFERENCE)
    text = "".join(read(page) for page in PAGES if name in read(page))
    assert flags_of(COMMANDS[name]) - set(re.findall(r"--[a-z-]+", text)) == set()


def public_names():
    names = {name: getattr(zch, name) for name in zch.__all__}
    for module in (zch.init, zch.optim):
        names |= {name: getattr(module, name) for name in module.__all__}
    return names | {n: getattr(zch.Store, n) for n in vars(zch.Store) if not n.startswith("_")}


@pytest.mark.parametrize("name", public_names())
def test_the_reference_has_every_name_with_its_options(name):
    pattern = rf"(zch\.|Store\.)?{name}(\(.*|$)"
    entries = " ".join(span for span in code_spans(REFERENCE) if re.match(pattern, span))
    assert entries
    thing = public_names()[name]
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    if callable(thing) and not is_error and "(...)" not in entries:
        parameters = inspect.signature(thing).parameters.values()
        options = {p.name for p in parameters if p.default is not p.empty}
        assert options - set(re.findall(r"(\w+)=", entries)) == set()


def test_the_common_errors_quote_real_messages():
    sources = [*ROOT.glob("zch/**/*.py"), *ROOT.glob("server/**/*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(read(path))))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    table = read(REFERENCE).partition("## Common errors")[2]
    quoted = re.findall(r"(?m)^\| `(.*?)` \|", table)
    assert quoted and [message for message in quoted if message not in texts] == []
