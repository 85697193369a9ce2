"""A release of torch that lacks something private gets a message, not a traceback."""

import pytest

from support.project import Project

FAILING = "import torch\ndef test_a():\n    assert torch.allclose(torch.ones(2), torch.zeros(2))\n"


def project_after(tmp_path, change):
    """Every pytest process loads `release` as a plugin, ahead of tolbot's work."""
    files = {"release.py": f"import torch\n{change}\n", "test_a.py": FAILING}
    return Project(tmp_path, {**files, "pytest.ini": "[pytest]\naddopts = -p release\n"})


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("torch.testing._comparison", "NumberPair"),
        ("torch.utils._python_dispatch", "_disable_current_modes"),
        ("torch._C", "_set_fp32_precision_setter"),
    ],
)
def test_a_run_stops_and_names_what_is_gone(tmp_path, owner, name):
    done, results = project_after(tmp_path, f"del {owner}.{name}").run()
    assert (done.returncode, results.complete) == (3, False)
    assert name in done.stderr and "upgrade tolbot" in done.stderr.lower()
    assert "Traceback" not in (tmp_path / "results.pytest.log").read_text()


def test_what_only_diagnosis_needs_leaves_the_failure_unverified(tmp_path):
    project = project_after(tmp_path, "del torch.utils._python_dispatch.TorchDispatchMode")
    assert project.run()[0].returncode == 1
    (finding,) = project.report()["findings"]
    assert (finding["cause"], "TorchDispatchMode" in finding["message"]) == ("unverified", True)
