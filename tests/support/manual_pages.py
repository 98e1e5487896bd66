"""The manual's pages, and the blocks, commands and headings in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Also one that is indented, as in a list, or fenced with tildes.
_BLOCK = re.compile(r"^( *)(```+|~~~+)(.*)\n((?:.*\n)*?) *\2$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    line: int


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    text = read(page)
    return [
        Block(
            match[3].strip(),
            re.sub(f"(?m)^{match[1]}", "", match[4]),
            text.count("\n", 0, match.start(4)) + 1,
        )
        for match in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", read(page))


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def anchors(page):
    """Each heading's, as GitHub makes it, with its line."""
    text = _BLOCK.sub(lambda block: "\n" * block[0].count("\n"), read(page))
    headings = ((n, re.match(r"#+ (.*)", line)) for n, line in enumerate(text.split("\n"), 1))
    return {re.sub(r"[^\w -]", "", h[1].lower()).replace(" ", "-"): n for n, h in headings if h}


def parts(page, starts):
    """Its blocks, cut at the headings that `starts` names as in `page.md#anchor`."""
    named = {f"{page.name}#{anchor}": line for anchor, line in anchors(page).items()}
    lines = {page.name: 0} | {name: line for name, line in named.items() if name in starts}
    found = {}
    for block in blocks(page):
        *_, name = (name for name, line in lines.items() if line < block.line)
        found.setdefault(name, []).append(block)
    return found


def commands(block):
    """Each as one line, without comments or a closing `&`."""
    if block.language == "console":
        return [command for command, _ in transcript(block)]
    found, pending = [], ""
    for line in block.text.replace("\\\n", " ").splitlines() if block.language == "sh" else []:
        pending += line + "\n"
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:  # A quote goes on in the next line.
            continue
        if words:
            found.append(shlex.join(words[:-1] if words[-1] == "&" else words))
        pending = ""
    assert not pending, f"the block at line {block.line} has an unclosed quote"
    return found


def transcript(block):
    """The commands of a `console` block, each with what it prints."""
    before, *entries = re.split(r"(?m)^\$ ", block.text)
    assert not before, f"the block at line {block.line} must begin with '$ '"
    return [tuple(entry.split("\n", 1)) for entry in entries]
