"""Whatever the machine or the input lacks, a command gives its result, or exit 2 and one line."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from support.builders import case, check, results
from tolbot.model.errors import InputError
from tolbot.model.results_file import save_results
from tolbot.model.settings import parse_settings
from tolbot.model.tolerances_file import parse_tolerances

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and `ulimit -v`")


def shell(folder, arguments):
    save_results(folder / "r.json", results(case(check())))
    command = f"ulimit -v 1500000; {shlex.quote(sys.executable)} -m tolbot {arguments}"
    return subprocess.run(["bash", "-c", command], cwd=folder, capture_output=True, text=True)


@on_linux
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check r.json > /dev/full", "No space left"),
        ("check model.pt", "model.pt: is not a results file"),
        ("check r.json --tolerances odd.json", r"\x1b[31m\n::error::x"),
        ("check $'a\\n::error::b'", r"a\n::error::b"),
    ],
)
def test_an_error_is_one_line(tmp_path, arguments, words):
    (tmp_path / "model.pt").touch()
    os.truncate(tmp_path / "model.pt", 1900 << 20)
    entry = {"test": "a", "reason": "r", "atol": 1, "rtol": 0, "\x1b[31m\n::error::x": 1}
    (tmp_path / "odd.json").write_text(json.dumps({"tolbot": 1, "entries": [entry]}))
    done = shell(tmp_path, arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, words in line) == (2, True), line


@on_linux
def test_a_pipe_is_read_under_a_memory_cap(tmp_path):
    assert shell(tmp_path, "check r.json --base <(cat r.json)").returncode == 0


def test_quoted_output_issues_no_workflow_command():
    assert InputError("said", ["##[error]y\x1b[2A"]).for_terminal() == "tolbot: said\n  | ##\\[error]y\\x1b[2A"


@pytest.mark.parametrize(
    ("parse", "text", "words"),
    [
        (parse_tolerances, '{"rows": [' + '{"a": 1},' * 600_000 + "{}]}", "is not a tolbot file"),
        (parse_tolerances, '{"tolbot": 1, "entries": [' + "[1, 2],\n" * 600_000 + "{}]}", r"entries\[0\]"),
        (parse_settings, "\n" + ".".join("a" * 100_000) + " = 1", ":2: has a key of more than 32"),
    ],
    ids=["other JSON", "wrong entries", "long key"],
)
def test_a_large_wrong_file_is_refused_before_the_slow_parser(parse, text, words):
    with pytest.raises(InputError, match=words):
        parse(text.encode())
