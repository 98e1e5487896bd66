"""A checkpoint's path names a directory, or a prefix in an object store."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import cast

from zch.checkpoint.files import PathLike, as_path
from zch.checkpoint.local import LOCAL
from zch.checkpoint.objects import PROTOCOLS, object_files
from zch.checkpoint.storage import Files
from zch.checks import show
from zch.errors import InvalidInput

# One slash is enough, as a Path has already folded the two.
_URL = re.compile(rf"({'|'.join(PROTOCOLS)})://?([^/]*)(.*)", re.DOTALL)


class _Url(PurePosixPath):
    """Only a name, as every path is above `Files`."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


def location(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not (match := _URL.fullmatch(os.fsdecode(path))):
        return as_path(path)
    protocol, bucket, key = match.groups()
    if re.search(r"[@?]", match[0]) or ":" in bucket:  # It is not shown, as it may hold a secret.
        raise InvalidInput(
            f"a checkpoint's URL is {protocol}://BUCKET/PREFIX, with no @ or ?; give the "
            "credentials and the endpoint in the environment"
        )
    if not bucket or "\0" in key or ".." in key.split("/"):
        raise InvalidInput(f"{show(match[0])} must name a bucket, and have no .. in its prefix")
    return cast(Path, _Url(f"{protocol}:/{bucket}{key}"))


def is_url(path: PurePosixPath | Path) -> bool:
    return isinstance(path, _Url)


def files_for(path: Path, local: Files = LOCAL) -> Files:
    return object_files(path.parts[0].removesuffix(":")) if is_url(path) else local
