"""Prints zch's dependencies except torch, which a worker on the native backend never imports."""

import re
import tomllib
from pathlib import Path

for line in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if not re.match(r"torch(?![\w.-])", line):
        print(line)
