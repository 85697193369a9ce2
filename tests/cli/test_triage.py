"""`tolbot triage` as a user runs it."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support.logs import sample
from support.project import Project
from tolbot.cli.triage import triage
from tolbot.model.errors import InputError
from tolbot.model.tolerances_file import parse_tolerances


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_tf32_failure_gives_a_tenfold_candidate_without_torch(project):
    project.write("torch.py", "raise ImportError")
    project.write("numpy.py", "raise ImportError")
    log = sample("legacy-tf32-hard-wrap")
    done = project.tolbot("triage", "-", "--format", "json", "--chip", "A100", input=log.read_text())
    finding = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, finding["suggestion"], finding["growth"]) == (1, None, 10)
    (entry,) = parse_tolerances(json.dumps({"tolbot": 1, "entries": [finding["candidate"]]}).encode())
    assert (entry.atol, entry.rtol, entry.device, entry.chip, entry.mode) == (0.05, 0, "cuda", "a100", "tf32")
    text = project.tolbot("triage", log).stdout
    assert "atol 0.005 -> 0.05 (10×" in text
    assert "tolbot run --device cuda --mode tf32 -- -k test_volume_same_cuda_tf32" in text


def test_the_candidate_makes_the_test_pass_and_its_command_runs_it(project):
    test = """
        import torch
        def test_sum():
            torch.testing.assert_close(torch.tensor([1 + 2.0**-13]), torch.ones(1), atol=1e-5, rtol=0)
    """
    project.write("test_a.py", test)
    project.write("ci.log", project.pytest().stdout)
    (finding,) = json.loads(project.tolbot("triage", "ci.log", "--format", "json").stdout)["findings"]
    project.entries(finding["candidate"])
    done = project.tolbot(*shlex.split(finding["message"].split("`")[1])[1:])
    assert done.returncode == 0, done.stdout
    assert "1 passed" in done.stdout


@pytest.mark.parametrize(
    ("text", "options", "code", "said"),
    [
        ("=== 3 passed in 1.0s ===", [], 0, "no failure found"),
        ("Successfully installed torch", [], 3, "no sign that a test run ended"),
        ("", ["absent.log"], 2, "absent.log: cannot be read"),
        ("", ["--device", "cuda:0"], 2, "Give one such as cuda"),
    ],
)
def test_exit_codes(project, text, options, code, said):
    done = project.tolbot("triage", project.write("ci.log", text), *options)
    assert done.returncode == code
    assert said in " ".join((done.stdout + done.stderr).split())


def test_closed_input_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="stdin: is closed"):
        triage([Path("-")])
