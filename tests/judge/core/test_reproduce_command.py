"""The shell command that runs a finding's test again."""

import json
import shlex

import pytest

from support import builders as b
from support.project import Project
from tolbot.judge.pipeline import judge
from tolbot.model.collection import SuiteCollection


@pytest.mark.parametrize("test", ["t.py::t[a b;$(id)'\"]", "-p.py::t", "@t.py::t"])
def test_a_test_id_stays_one_path_in_the_command(test):
    run = b.results(b.case(b.failing(), id=test), seed=3, args=["tests", "--dtype=half", "-x"])
    (finding,) = judge([run], b.tolerances()).findings
    *options, path, dtype, flag = shlex.split(finding.reproduce)
    assert " ".join(options) == "tolbot run --out rerun.json --device cuda --mode tf32 --seed 3 --"
    assert (path.removeprefix("./"), path[0] in "-@", dtype, flag) == (test, False, "--dtype=half", "-x")


@pytest.mark.parametrize(
    ("args", "filters", "kept"),
    [
        ("--ragged a.py --dtype half b.py::t", "a.py b.py::t", "--ragged --dtype half"),
        ("tests -p plug -k 'a or $(b)' --cov", "tests '-k=a or $(b)'", "-p plug -k 'a or $(b)' --cov"),
        ("-x tests --data tests", "tests", "-x --data tests"),
        ("--data tests --ragged tests", "tests", "--data tests --ragged"),
        ("--lf --sw-skip --stepwise tests --swap", "tests --lf --sw", "--swap"),
        ("tests --sizes 64 100", "tests", "--sizes 64 100"),
        ("tests tests --data tests", "tests tests", "--data tests"),
        ("tests --dtype half more", None, "--dtype half"),
    ],
)
def test_the_command_keeps_the_suites_options(args, filters, kept):
    run = b.results(b.case(b.failing()), args=shlex.split(args))
    if filters:
        run.collection = SuiteCollection(collected=1, selected=1, ids="", code="", filters=shlex.split(filters))
    (finding,) = (finding for finding in judge([run], b.tolerances()).findings if finding.test)
    assert finding.reproduce.partition(" -- ")[2] == f"{shlex.quote(b.TEST)} {kept}"


def test_the_command_repeats_the_failure(tmp_path):
    """With real torch."""
    source = (
        "import pytest, torch\n\n\n@pytest.mark.parametrize('name', ['a b', '$(c)'])\ndef test_it(name):\n"
        "    torch.testing.assert_close(torch.randn(9), torch.zeros(9))\n"
    )
    conftest = """
        import pytest, torch
        def pytest_addoption(parser): parser.addoption("--wide", action="store_true")
        @pytest.fixture(autouse=True)
        def wide(request): torch.set_default_dtype(torch.float64 if request.config.option.wide else torch.float32)
    """
    project = Project(tmp_path, {"test_it.py": source, "conftest.py": conftest})
    done = project.tolbot("run", "--seed", "5", "--no-diagnose", "--format", "json", "--", "--wide", "test_it.py")
    first = json.loads(done.stdout)["findings"][0]
    _, run, *words = shlex.split(first["reproduce"])
    (again,) = json.loads(project.tolbot(run, "--no-diagnose", "--format", "json", *words).stdout)["findings"]
    assert (again["id"], again["max_abs"]) == (first["id"], first["max_abs"])
