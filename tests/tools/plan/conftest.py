import json

import pytest
from click.testing import CliRunner

from zch.cli.plan import plan


@pytest.fixture
def run_plan(tmp_path):
    """Runs the command on a path, or on the text or bytes of a TOML file."""

    def run(source, *flags):
        if isinstance(source, str | bytes):
            data, source = source, tmp_path / "tables.toml"
            source.write_bytes(data.encode() if isinstance(data, str) else data)
        arguments = [str(source), "--memory=64GiB", *map(str, flags)]
        return CliRunner().invoke(plan, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def planned(run_plan):
    """The report as JSON, with its lines by world size under "at"."""

    def report(source, *flags):
        result = run_plan(source, "--json", *flags)
        assert result.exit_code == 0, result.output
        found = json.loads(result.stdout)
        return {**found, "at": {line["world_size"]: line for line in found["world_sizes"]}}

    return report
