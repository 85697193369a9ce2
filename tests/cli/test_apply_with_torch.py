"""`apply --in-code`, `apply --base` and positional ids, with real torch and pytest."""

from support.project import Project

START = """\
import pytest
import torch
from torch.testing import assert_close


def sums(dtype=torch.bfloat16, slip=1.0):
    x = torch.randn(32, 16).to(dtype)
    return (x @ x.T).float() * slip, x.float() @ x.float().T
"""
IN_CODE = f"""{START}
OWN = 1e-3  # é
SHARED = 0.001


def test_literal():
    out, ref = sums()
    assert_close(out, ref, atol=0,   rtol=0.001)  # 0.001 was a guess


def test_constant():
    out, ref = sums()
    assert torch.allclose(out, ref, atol=0, rtol=OWN)


def test_bound():
    out, ref = sums()
    assert (out - ref).abs().max() < 0.002


def test_shared():
    out, ref = sums()
    assert_close(out, ref, atol=0, rtol=SHARED)


def test_bug():
    out, ref = sums(slip=1.1)
    assert_close(out, ref, atol=0, rtol=SHARED)


def test_default():
    out, ref = sums()
    assert_close(out, ref)
"""
PARAMETERS = f"""{START}

@pytest.mark.parametrize("case", [{{"slip": 1.0}}])
def test_sums(case):
    out, ref = sums(slip=case["slip"])
    assert_close(out, ref, atol=0.001, rtol=0)
"""


def failed(done):
    return sorted(line.split()[1].partition("::")[2] for line in done.stdout.splitlines() if line.startswith("FAILED"))


def test_in_code(tmp_path):
    project, path = Project(tmp_path), tmp_path / "test_it.py"
    path.write_bytes(before := IN_CODE.replace("\n", "\r\n").encode())
    project.run()
    done = project.tolbot("apply", "results.json", "--in-code")
    assert (done.returncode, "Changed 3 numbers in 1 file." in done.stdout) == (0, True), done.stdout
    assert "the new value is unverified: assert_close(out, ref) in test_it.py::test_bug" in done.stdout
    assert "has no number to change" in done.stdout
    after = path.read_bytes()
    changed = [old for old, new in zip(before.split(b"\r\n"), after.split(b"\r\n"), strict=True) if old != new]
    assert len(changed) == 3 and b"atol=0,   rtol=0.006)  # 0.001 was a guess" in after
    assert not (tmp_path / "tolerances.json").exists()
    assert failed(project.pytest("--tolbot-seed", "0")) == ["test_bug", "test_default", "test_shared"]

    again = project.tolbot("apply", "results.json", "--in-code")
    assert (again.returncode, "has changed since the run" in again.stderr, path.read_bytes()) == (2, True, after)

    path.unlink()
    (elsewhere := tmp_path / "elsewhere.txt").write_bytes(before)
    path.symlink_to(elsewhere)
    assert "not a Python file of the project" in project.tolbot("apply", "results.json", "--in-code").stdout
    assert elsewhere.read_bytes() == before


def test_an_entry_follows_its_parameter_and_its_file(tmp_path):
    project = Project(tmp_path, {"test_it.py": PARAMETERS})
    project.run(out="first.json")
    project.tolbot("apply", "first.json")
    (tmp_path / "base-tolerances.json").write_bytes((tmp_path / "tolerances.json").read_bytes())

    project.write("test_it.py", PARAMETERS.replace("[{", '[{"slip": 1.001}, {'))
    plain = project.pytest()
    assert failed(plain) == ["test_sums[case0]", "test_sums[case1]"]
    assert "measured on other parameters (case={'slip'=1})" in plain.stdout
    done, _ = project.run()
    assert (done.returncode, "measured on other parameters" in done.stdout) == (1, True)
    (tmp_path / "by-id.json").write_text((tmp_path / "tolerances.json").read_text().replace("measured_on", "other"))
    by_id = project.report("results.json", "--tolerances", "by-id.json")
    assert [f["test"] for f in by_id["findings"]] == ["test_it.py::test_sums[case1]"], "The entry would pass the bug."
    assert "Moved 1 entry." in project.tolbot("apply", "results.json", "--base", "first.json").stdout
    report = project.report("results.json", "--base", "first.json", "--base-tolerances", "base-tolerances.json")
    assert {(f["test"], f["cause"]) for f in report["findings"]} == {("test_it.py::test_sums[case0]", "logic")}

    (tmp_path / "test_it.py").unlink()
    project.write("test_moved.py", PARAMETERS.replace("out", "result"))
    project.run(out="moved.json")
    done = project.tolbot("apply", "moved.json", "--base", "results.json")
    assert "Moved 1 entry.\nThere is no suggestion to write." in done.stdout, done.stdout
    assert project.tolbot("check", "moved.json").returncode == 0
