"""A sample of the labelled cases in `benchmarks/cases`, judged by their own scorer."""

import os
import sys
from pathlib import Path

import pytest

from support.project import REPOSITORY, Project

CASES = REPOSITORY / "benchmarks" / "cases"


@pytest.mark.parametrize("folder", [CASES, CASES / "more"], ids=["first", "more"])
def test_no_bug_gets_a_suggestion_and_rounding_does(tmp_path, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = Project(tmp_path).python(
        CASES / "score.py", "--cases", folder, "--every", 7, "--verbose", env={"PATH": path}
    )
    assert done.returncode == 0, done.stdout + done.stderr
