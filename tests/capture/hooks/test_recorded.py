"""What `tolbot run` records for each comparator."""

import re

import pytest

from tolbot.model.entries import Tolerance


def test_the_hooks_change_no_outcome_and_no_message(project, plain, tests):
    def failures(text):
        text = re.sub(
            r"0x[0-9a-f]+|[EW]\d{4} [\d:.]+ +\d+",
            "",
            re.search(r"(?s)= FAILURES =.*?(?=\n=+ (warnings summary|PASSES|short test summary info) =)", text)[0],
        )
        return [line.strip("=_- ") for line in text.splitlines()]

    passed = {line.rpartition("::")[2] for line in plain.stdout.splitlines() if line.startswith("PASSED")}
    assert passed == {name for name, test in tests.items() if test.outcome == "passed"}
    assert {"test_dynamo_is_not_imported", "test_own_keeps_its_signature", "test_assertions_still_compile"} <= passed
    assert tests["test_equal_in_script"].outcome in ("passed", "skipped")
    assert failures((project.root / "results.pytest.log").read_text()) == failures(plain.stdout)


@pytest.mark.parametrize(
    ("test", "name", "tolerance", "mismatched"),
    [
        (
            "test_same",
            "same({'a': [ref, ref], 'b': ref}, {'a': [ref, out], 'b': ref})['a'][1]",
            Tolerance(1e-4, 1e-4),
            8,
        ),
        ("test_rtol_equal_bfloat16", "assertRtolEqual(out.bfloat16(), ref.bfloat16())", Tolerance(1e-3, 1e-3), 8),
        ("test_almost_equal", "assertAlmostEqual(out[0].item(), 1.0)", Tolerance(5e-4), 1),
        ("test_approx", "approx(out[0].item(), 1.0)", Tolerance(0.01), 1),
        ("test_approx_list", "approx(out.tolist(), ref.tolist())", Tolerance(1e-12, 1e-6), 8),
        ("test_approx_array", "approx(out.numpy(), ref.numpy())", Tolerance(1e-12, 1e-3), 8),
        ("test_own", "verify(out, ref)", Tolerance(1e-8, 1e-5), 8),
        ("test_own_returning", "is_near(out, ref)", Tolerance(1e-6), 8),
        ("test_own_with_a_tensor_named_self", "approx_equal(out, ref)", Tolerance(1e-5), 8),
        ("test_own_with_a_test_case_named_self", "on_case(None, out, ref)", Tolerance(1e-5), 8),
        ("test_own_calling_others", "twice(out, ref)", Tolerance(1e-6), 8),
        ("test_own_choosing_its_tolerance", "by_dtype(out, ref)", Tolerance(3e-6), 8),
        ("test_own_without_a_tolerance", "fixed(out, ref)", Tolerance(), 8),
        ("test_bound", "bound(err.max())", Tolerance(1e-3), 1),
        ("test_bound_elementwise", "bound(numpy.abs(out.numpy() - ref.numpy()))", Tolerance(1e-3), 8),
    ],
)
def test_a_failure_is_one_check_with_statistics(tests, test, name, tolerance, mismatched):
    (check,) = [check for check in tests[test].checks if not check.passed]
    assert (check.name, check.tolerance, check.calls) == (name, tolerance, 1)
    assert (check.stats.mismatched, check.stats.max_abs) == (mismatched, 0.25)
    assert len(tests[test].checks) == (2 if test == "test_same" else 1)


def test_the_items_of_a_list_are_checks_of_their_own(tests):
    assert [(check.name[-3:], check.passed) for check in tests["test_rtol_equal"].checks] == [
        ("[0]", True),
        ("[1]", False),
    ]


@pytest.mark.parametrize(("size", "multiplier"), [(8, 3), (2000, 2)])
def test_same_with_float64_is_the_ratio_rule(findings, size, multiplier):
    finding = findings[f"test_same_by_ratio[{size}]"]
    assert (finding["multiplier"], finding["rmse"], finding["ref_rmse"]) == (multiplier, 0.25, 0.0625)


@pytest.mark.parametrize(
    "test",
    [
        "test_equal",
        "test_equal_in_unittest",
        "test_approx_length",
        "test_almost_equal_integers",
        "test_rtol_equal_integers",
    ],
)
def test_no_tolerance_bears_on_exact_comparisons(findings, test):
    assert (findings[test]["cause"], findings[test]["candidate"]) == ("exact", None)


@pytest.mark.parametrize(
    ("test", "edit"),
    [
        ("test_bound", r"change `0.001` at test_it.py:\d+ to 0.4\."),
        ("test_less", r"change `TOLERANCE` at test_it.py:\d+ from 0.001 to 8\."),
        ("test_bound_by_reference", r"change the factor `2` at test_it.py:\d+ to 6\."),
    ],
)
def test_a_bound_gets_a_source_edit_and_no_entry(findings, test, edit):
    finding = findings[test]
    assert (finding["cause"], finding["suggestion"], finding["candidate"]) == ("unverified", None, None)
    assert re.search(f"Only if you have verified that this is rounding, {edit}", finding["diagnosis"]["advice"])


def test_a_bound_that_holds_is_seen(tests):
    (check,) = tests["test_bound_that_holds"].checks
    assert (check.passed, check.tolerance, check.stats.max_abs) == (True, Tolerance(0.5), 0.25)


@pytest.mark.usefixtures("tests")
def test_tests_with_no_check_are_listed(project):
    unobserved = {test.rpartition("::")[2] for test in project.report()["unobserved"]}
    assert unobserved >= {"test_negated", "test_other_inequalities", "test_approx_of_other_things"}


def test_a_comparator_that_does_not_exist_is_refused(make_project):
    project = make_project()
    project.write("pyproject.toml", '[tool.tolbot]\ncomparators = ["kernels.checks:verfy"]\n')
    done = project.tolbot("run", "--device", "cpu", "--", "-k", "test_own")
    assert done.returncode == 2
    assert "kernels.checks:verfy is not a Python function" in done.stderr


def test_a_failure_points_to_a_comparator_whose_module_never_came(make_project):
    project = make_project()
    project.write("pyproject.toml", '[tool.tolbot]\ncomparators = ["kernel.checks:verify"]\n')
    project.write("test_other.py", "def test_a(): raise AssertionError('far')")
    (test,) = project.run("--", "test_other.py")[1].tests
    assert "kernel.checks:verify, whose module was not imported" in test.failure.message
