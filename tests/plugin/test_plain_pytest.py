"""The plugin under plain pytest."""

import pytest

from support.project import Project

NOTHING_HEAVY = "import sys\ndef test_a():\n    assert not {'torch', 'typer', 'github'} & sys.modules.keys()\n"
CLOSE = """
    import torch
    def test_a():
        assert not torch.are_deterministic_algorithms_enabled()
        torch.testing.assert_close(torch.tensor([1.25]), torch.ones(1), atol=0.5, rtol=0)
    def test_b():
        torch.testing.assert_close(torch.tensor([1.25]), torch.ones(1), atol=0.01, rtol=0)
"""


@pytest.mark.parametrize(
    "tolerances",
    [None, '{"speed": 3}', '{"tolbot": 1, "entries": [{"test": "other*", "atol": 1, "rtol": 0, "reason": "r"}]}'],
    ids=["no file", "another tool's file", "entries for other tests"],
)
def test_loading_the_plugin_imports_nothing_heavy(tmp_path, tolerances):
    project = Project(tmp_path, {"test_a.py": NOTHING_HEAVY, **({"tolerances.json": tolerances} if tolerances else {})})
    assert project.pytest().returncode == 0


def test_pytest_does_not_compile_tolbot_again(tmp_path):
    test = """
        def test_a():
            from tolbot.plugin import plain_pytest
            assert type(plain_pytest.__loader__).__name__ == "SourceFileLoader"
    """
    assert Project(tmp_path, {"test_a.py": test}).pytest("-p", "tolbot").returncode == 0


def test_an_entry_can_tighten_and_is_suspended_when_the_code_changes(tmp_path):
    project = Project(tmp_path, {"test_a.py": CLOSE})
    project.entries(
        {"test": "test_a.py::test_a", "atol": 0.1, "rtol": 0},
        {"test": "test_a.py::test_b", "atol": 1, "rtol": 0, "replaces": {"atol": 0.02, "rtol": 0}},
    )
    output = project.pytest().stdout
    assert "2 failed" in output
    assert "tolerances.json sets atol 0.1, rtol 0 in place of atol 0.5, rtol 0" in output
    assert "suspended. It replaced atol 0.02, rtol 0, but the code now has atol 0.01, rtol 0" in output


def test_a_malformed_file_stops_pytest_with_its_place(tmp_path):
    project = Project(tmp_path, {"test_a.py": CLOSE})
    project.entries({"test": "*", "atol": -1, "rtol": 0})
    done = project.pytest()
    assert (done.returncode, "(entries[0].atol)" in done.stderr, "Traceback" in done.stderr) == (4, True, False)


def test_patterns_that_tie_on_a_check_are_an_error(tmp_path):
    project = Project(tmp_path, {"test_a.py": CLOSE})
    project.entries({"test": "test_a*", "atol": 1, "rtol": 0}, {"test": "*test_b", "atol": 2, "rtol": 0})
    done, _ = project.run()
    assert done.returncode == 2
    assert "entries[0]" in done.stderr and "entries[1]" in done.stderr
    assert project.pytest().returncode == 4
