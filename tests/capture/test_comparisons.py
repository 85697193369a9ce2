"""Which comparisons are checks, what they are called, and that entries reach those alone."""

import re
from pathlib import Path

import pytest

from support.samples import by_name, names_in, project_of
from tolbot.model.entries import Tolerance

SAMPLE = Path(__file__).parent / "samples" / "comparisons.py"
CHECKS = names_in(SAMPLE, "test_check_")
FILES = {
    "helpers.py": """
        import torch

        def verify(got, want, tol, msg=None):
            torch.testing.assert_close(got, want, atol=tol, rtol=0, msg=msg)

        def both_close(a, b):
            torch.testing.assert_close(a, b)
            torch.testing.assert_close(a.T, b.T)

        def configured(a, b, reduction, options):
            torch.testing.assert_close(a, b)

        def is_close(a, b):
            return torch.allclose(a, b)

        def require_close(a, b):
            if torch.allclose(a, b):
                return True
            raise AssertionError("differ")
    """,
    "library.py": """
        import torch

        def differs(a, b):
            return not torch.allclose(a, b)

        def validate(a, b):
            assert torch.allclose(a, b)

        def rejects(function):
            try:
                function()
            except AssertionError:
                return True
    """,
}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return by_name(project_of(tmp_path_factory.mktemp("bare"), SAMPLE, FILES).run("--no-diagnose")[1])


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    project = project_of(tmp_path_factory.mktemp("loose"), SAMPLE, FILES)
    project.entries({"test": "*", "atol": 1, "rtol": 0})
    return project


@pytest.fixture(scope="module")
def covered(loose):
    return by_name(loose.run("--no-diagnose", "--", "-n", "2")[1])


def failed(tests):
    return {name for name, test in tests.items() if test.outcome == "failed"}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_is_recorded_failing_and_passing(bare, covered, name):
    assert bare[name].failure.kind == "check"
    before = next(check for check in bare[name].checks if not check.passed)
    after = next(check for check in covered[name].checks if check.key == before.key)
    assert (before.stats.max_abs, before.stats.mismatched, before.origin) == (0.25, 1, "code")
    assert (after.stats.max_abs, after.stats.mismatched, after.origin) == (0.25, 0, "entry")
    assert (after.tolerance, after.replaced) == (Tolerance(1, 0), before.tolerance)


def test_entries_reach_checks_and_nothing_else(bare, covered):
    stays = set(names_in(SAMPLE, "test_stays_failing"))
    assert failed(bare) == {*CHECKS, *stays}
    assert failed(covered) == stays


def test_plain_pytest_applies_the_same_entries(loose):
    output = loose.pytest("--tb=no").stdout
    assert "tolbot: 1 entry of tolerances.json in force" in output
    assert set(re.findall(r"^FAILED \S+::(\w+)", output, re.MULTILINE)) == set(names_in(SAMPLE, "test_stays_failing"))


@pytest.mark.parametrize(
    ("test", "names"),
    [
        ("assert_close", ["assert_close(A, B)"]),
        ("by_name", ["assert_close(A, B)"]),
        ("allclose", ["allclose(A, B)"]),
        ("method", ["allclose(A + 0, B)"]),
        ("isclose_all", ["isclose(A, B)"]),
        ("helper_with_a_configuration", ["configured(A, B, 'mean', ...)"]),
        ("assert_equal", ["assertEqual(A, B)"]),
        ("helper", ["verify(A, B)"]),
        ("helper_twice", ["verify(A, B)", "verify(A, B) #2"]),
        ("helper_with_two_assertions", [f"both_close(A, B) > assert_close({x})" for x in ("a, b", "a.T, b.T")]),
        ("loop", ["assert_close(A + shift, B + shift)"]),
        ("loop_over_tolerances", ["assert_close(A, B)", "assert_close(A, B) #2"]),
        ("generator", ["allclose(a, b)"]),
    ],
)
def test_names(covered, test, names):
    assert [check.name for check in covered[f"test_check_{test}"].checks] == names


def test_items_of_a_container_are_checks_of_their_own(covered):
    items = [check.name.rpartition(")")[2] for check in covered["test_check_container"].checks]
    assert items == ["['x']", "['y'][0]", "['y'][1]"]


def test_statistics_and_location(bare):
    (check,) = bare["test_check_helper"].checks
    assert "verify(A, B, 1e-3, msg" in SAMPLE.read_text().splitlines()[check.line - 1]
    assert (check.file, check.dtype, check.device, check.mode) == ("test_sample.py", "float32", "cpu", "strict")
    stats = check.stats
    assert (stats.total, stats.rmse, stats.max_rel) == (4, 0.125, 0.25 / 3)
    assert (stats.abs_at.index, stats.abs_at.actual, stats.abs_at.expected) == ((1, 0), 3.25, 3.0)


def test_control_flow_is_not_recorded(bare):
    for name in ("negated", "raises", "caught", "convergence_loop", "library", "gradcheck", "assert_not_equal"):
        assert [check for check in bare[f"test_leak_{name}"].checks if check.governed] == []
    assert bare["test_leak_isclose_as_a_mask"].checks == []


def test_a_discarded_result_is_marked(bare):
    (check,) = bare["test_leak_discarded"].checks
    assert (check.discarded, check.passed) == (True, False)


def test_a_failure_in_library_code_says_how_to_name_a_helper(bare, tmp_path):
    assert 'add "library.py" to `helpers`' in bare["test_stays_failing_in_library"].failure.message
    project = project_of(tmp_path, SAMPLE, {**FILES, "pyproject.toml": '[tool.tolbot]\nhelpers = ["library.py"]'})
    (test,) = project.run("--no-diagnose", "--", "-k", "in_library")[1].tests
    assert [check.name for check in test.checks] == ["validate(A, B)"]
