"""The inputs that the guided fuzzer has kept: one archive for each target."""

import io
import tarfile
from pathlib import Path

CORPUS = Path(__file__).parents[1] / "fuzz" / "corpus"
# libFuzzer knows only strings of bytes, so this joins an input's parts.
SEPARATOR = b"\n--part--\n"


def read_corpus(target):
    """The inputs, by name."""
    if not (path := CORPUS / f"{target}.tar.xz").exists():
        return {}
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_corpus(target, inputs):
    """The inputs are near copies of each other, so the archive is a small part of their size."""
    with tarfile.open(CORPUS / f"{target}.tar.xz", "w:xz") as archive:
        for name, data in sorted(inputs.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
