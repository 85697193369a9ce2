"""Runs the code blocks of a page of the manual, and compares what they print with what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.project import REPOSITORY

_AUTHOR = {f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
# IDs, digests and numbers, all of which may differ between machines.
_VARIES = re.compile(r"\b[0-9a-f]{7,}\b|-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")


def code_blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


def shell(command, folder):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**inherited, **_AUTHOR, "PATH": path}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def save(block, folder):
    """Writes a block of Python to the file that its first line names."""
    (folder / block.partition("\n")[0].removeprefix("# ")).write_text(block)


def run(block, folder):
    """Runs each line, and returns what they print. A line that should fail says so in its comment."""
    printed = ""
    for command in block.splitlines():
        done, expected = shell(command, folder), re.search(r"exits with (\d)", command)
        assert done.returncode == (int(expected[1]) if expected else 0), (command, done.stdout, done.stderr)
        printed += done.stdout
    return printed


def assert_shows(block, printed):
    """Ignores numbers and line breaks. In the block, `...` stands for any text."""
    shown, real = (" ".join(_VARIES.sub("0", text).split()) for text in (block, printed))
    pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
    assert re.fullmatch(pattern, real), f"The page shows:\n{block}\nThe command printed:\n{printed}"
