"""Triton is interpreted or compiled for a whole process, so each table of cases gets its own."""

from importlib.metadata import version
from pathlib import Path

import pytest

from support.project import REPOSITORY, Project
from tolbot.protocol.requirements import why_triton_is_opaque


@pytest.mark.skipif(
    bool(why_triton_is_opaque(version("triton"))), reason="this torch brings a Triton that tolbot cannot trace"
)
@pytest.mark.parametrize(
    ("cases", "interpret"),
    [("interpreted_cases.py", "1"), ("compiled_cases.py", "0"), ("language_cases.py", "0"), ("launch_cases.py", "0")],
)
def test_cases(cases, interpret, tmp_path):
    path = Path(__file__).parent / "isolated" / cases
    options = ("-q", "-p", "no:tolbot", "-c", REPOSITORY / "pyproject.toml", "--tb=short")
    done = Project(tmp_path).pytest(*options, path, env={"TRITON_INTERPRET": interpret})
    assert done.returncode == 0, done.stdout
