"""Follows a page in the working directory, as its reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner
from manual_commands import COMMANDS, is_run, own_part, parse
from manual_pages import commands, transcript
from processes import PATIENCE, free_ports

from zch.tools.options import read_toml
from zch.tools.plan.declared import from_toml
from zch.tools.train.settings import Settings

_ADDRESS = re.compile(r"[\w.-]+:\d{4,5}\b")
_SERVERS = ("zch serve", "zch-server", "zch gateway")
# Each page's file of settings, and what reads it.
_TOML = {
    "from-a-log.md": ("run.toml", lambda path: Settings().updated(str(path), read_toml(path))),
    "world-size.md": ("tables.toml", lambda path: from_toml(path, batch_size=1)),
}


class Reader:
    """zch's commands run in this process, so that torch is imported once; servers in their own."""

    def __init__(self, page, stack):
        self.names = {}  # Shared by the page's Python blocks.
        self.addresses = {}  # From the page's to those that are really served.
        self.printed = []
        self._page, self._stack = page, stack

    def follow(self, page_blocks):
        # A page may use its file of settings before it shows it.
        for block in (block for block in page_blocks if block.language == "toml"):
            name, read = _TOML[self._page.name]
            Path(name).write_text(block.text, encoding="utf-8")
            read(Path(name))
        for block in page_blocks:
            if block.language == "python":
                source = "\n" * (block.line - 1) + self._localised(block.text)
                exec(compile(source, self._page, "exec"), self.names)
            elif block.language == "console":
                for command, shown in transcript(block):
                    assert not is_run(command) or self.run(command) == shown
            else:
                self.printed += [self.run(c) for c in commands(block) if is_run(c)]

    def run(self, command):
        command = self._localised(command)
        own = own_part(command)
        known = own and command.startswith(("zch", "torchrun"))
        assert known, f"teach the reader to run `{command}`, or add it to NOT_RUN with the reason"
        # An absolute path becomes one under the working directory.
        name, arguments = own[0], [re.sub(r"(^|=)/", r"\1", word) for word in own[1]]
        if command.startswith("torchrun"):
            return self._torchrun(shlex.split(command)[1:])
        if name in _SERVERS:
            return self._serve(name, arguments)
        result = CliRunner().invoke(COMMANDS[name], arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
        return result.stdout

    def _localised(self, text):
        """An address that neither page nor scene serves is a KeyError, and is never dialled."""
        return _ADDRESS.sub(lambda match: self.addresses[match[0]], text)

    def _serve(self, name, arguments):
        program, *subcommand = name.split()
        words = [_script(program), *subcommand, *arguments, "--host=127.0.0.1", "--port=0"]
        process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        line = process.stdout.readline()
        assert "serving on" in line, f"{shlex.join(words)} did not start"
        for port, address in enumerate(line.split()[-1].split(","), parse(name, arguments)["port"]):
            self.addresses[f"127.0.0.1:{port}"] = address
        return line

    def _torchrun(self, arguments):
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)}"]
        words = [_script("torchrun"), *meeting, *arguments]
        return subprocess.check_output(words, text=True, timeout=3 * PATIENCE)


def _script(name):
    return os.path.join(os.path.dirname(sys.executable), name)
