"""Reads the subset of the Dockerfile syntax that docker/ uses, for the checks of those files."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Stage:
    name: str
    steps: list[tuple[str, str]] = field(default_factory=list)

    def last(self, instruction: str) -> str:
        return [text for word, text in self.steps if word == instruction][-1]

    @property
    def environment(self) -> dict[str, str]:
        lines = (text for word, text in self.steps if word == "ENV")
        return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))

    @property
    def entry_point(self) -> list[str]:
        return json.loads(self.last("ENTRYPOINT"))

    @property
    def health_check(self) -> list[str]:
        return json.loads(self.last("HEALTHCHECK").partition("CMD ")[2])


def read_stages(path: Path) -> list[Stage]:
    lines = [line for line in path.read_text().splitlines() if not line.lstrip().startswith("#")]
    stages: list[Stage] = []
    for line in filter(None, "\n".join(lines).replace("\\\n", "").splitlines()):
        word, text = line.split(maxsplit=1)
        if word == "FROM":
            stages.append(Stage(text.partition(" AS ")[2] or str(len(stages))))
        else:
            stages[-1].steps.append((word, text))
    return stages
