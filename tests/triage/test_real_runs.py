"""Messages that the installed libraries build, as real pytest and unittest runs print them."""

import pytest

from support.logs import fold, outline, report_of
from support.project import Project
from tolbot.model.entries import Tolerance

SUITE = """
    import math
    import unittest

    import numpy as np
    import pytest
    import torch
    from tolbot import assert_accurate
    from torch.testing import assert_close

    ONES = torch.ones(4, 8)
    STEP = 2.0**-13

    def off(value):
        result = ONES.clone()
        result[1, 2] = value
        return result

    @pytest.mark.parametrize("label", ["a b", "x.y - [z]"])
    def test_close(label):
        print("Max error: 9.0, Absolute tolerance: 1.0, Relative tolerance: 1.0")
        quoted = "Greatest absolute difference: 7.0 at index (0,) (up to 1.0 allowed)"
        assert_close(off(1 + STEP), ONES)

    def test_passes():
        print("Max error: 8.0, Absolute tolerance: 1.0, Relative tolerance: 1.0")

    @pytest.mark.xfail
    def test_expected_failure(): assert_close(off(3), ONES)
    def test_wrong(): assert_close(off(3), ONES)
    def test_scalar(): assert_close(1 + STEP, 1.0, atol=1e-5, rtol=0)
    def test_nested(): assert_close({"a": [off(1 + STEP)]}, {"a": [ONES]})
    def test_complex(): assert_close(off(1 + STEP) * 1j, ONES * 1j)
    def test_sparse(): assert_close(off(1 + STEP).to_sparse(), ONES.to_sparse())
    def test_nan(): assert_close(off(math.nan), ONES)
    def test_integers(): assert_close(off(3).long(), ONES.long())
    def test_float8(): assert_close(off(2).to(torch.float8_e4m3fn), ONES.to(torch.float8_e4m3fn))
    def test_shape(): assert_close(ONES[0], ONES)
    def test_bare(): assert torch.allclose(off(2), ONES, atol=1e-3, rtol=1e-2)
    def test_bound(): assert (off(1.5) - ONES).abs().max().item() < 0.001
    def test_numpy(): np.testing.assert_allclose(off(1 + STEP).numpy(), ONES.numpy(), rtol=0, atol=1e-5)
    def test_numpy_nan(): np.testing.assert_allclose(off(math.nan).numpy(), ONES.numpy())
    def test_numpy_shape(): np.testing.assert_allclose(np.ones(2), np.ones(3))
    def test_numpy_integers(): np.testing.assert_allclose([1001, 5], [1000, 5])
    def test_numpy_equal(): np.testing.assert_array_equal([1 + STEP], [1.0])
    def test_numpy_decimals(): np.testing.assert_almost_equal(1 + STEP, 1.0, 5)
    def test_numpy_small(): np.testing.assert_allclose([1e-4, 3e-4], [2e-4, 1e-4])
    def test_approx(): assert 1 + STEP == pytest.approx(1.0)
    def test_approx_list(): assert [1 + STEP, 2.0] == pytest.approx([1.0, 2.0])
    def test_approx_array(): assert np.array([1 + STEP, 2.0]) == pytest.approx(np.array([1.0, 2.0]))
    def test_approx_numpy(): assert np.float64(1 + STEP) == pytest.approx(np.float64(1.0))
    def test_approx_nan(): assert math.nan == pytest.approx(1.0)
    def test_accurate(): assert_accurate(off(1.5), off(1 + STEP), ONES.double())
    def test_accurate_nan(): assert_accurate(off(math.nan), ONES, ONES.double())
    def test_exception(): raise RuntimeError("CUDA out of memory")

    def test_gradcheck():
        torch.autograd.gradcheck(lambda x: x * x.detach(), torch.ones(1).double().requires_grad_(), fast_mode=True)

    class TestOld(unittest.TestCase):
        def test_places(self): self.assertAlmostEqual(1 + STEP, 1.0, 5)
        def test_delta(self): self.assertAlmostEqual(np.float64(1 + STEP), np.float64(1), delta=1e-5)
        def test_tensor(self):
            "A docstring, which unittest prints below the name."
            assert_close(off(1 + STEP), ONES)
"""
STEP = 2.0**-13
# The cause, the greatest difference and the candidate.
CLOSE = ("unverified", STEP, Tolerance(2e-4, 1.3e-6))
PLAIN = ("unverified", pytest.approx(STEP, rel=1e-4), Tolerance(2e-4, 0))
UNITTEST = {"TestOld::test_places": PLAIN, "TestOld::test_delta": PLAIN, "TestOld::test_tensor": CLOSE}
EXPECTED = {
    "test_close[a b]": CLOSE,
    "test_close[x.y - [z]]": CLOSE,
    "test_wrong": ("excess", 2, None),
    "test_scalar": PLAIN,
    "test_nested": CLOSE,
    "test_complex": CLOSE,
    "test_sparse": CLOSE,
    "test_nan": ("nonfinite", "nan", None),
    "test_integers": ("exact", 2, None),
    "test_float8": ("exact", None, None),
    "test_shape": ("exact", None, None),
    "test_bare": ("unverified", None, None),
    "test_bound": ("unverified", 0.5, None),
    "test_numpy": PLAIN,
    "test_numpy_nan": ("nonfinite", None, None),
    "test_numpy_shape": ("exact", None, None),
    "test_numpy_integers": ("exact", 1, None),
    "test_numpy_equal": ("exact", PLAIN[1], None),
    "test_numpy_decimals": PLAIN,
    "test_numpy_small": ("excess", 2e-4, None),
    "test_approx": PLAIN,
    "test_approx_list": PLAIN,
    "test_approx_array": PLAIN,
    "test_approx_numpy": PLAIN,
    "test_approx_nan": ("nonfinite", "nan", None),
    "test_accurate": ("unverified", 0.5, None),
    "test_accurate_nan": ("nonfinite", None, None),
    "test_exception": ("error", None, None),
    "test_gradcheck": ("unverified", pytest.approx(1), None),
    **UNITTEST,
}
STYLES = {
    "long": ["--junitxml=junit.xml"],
    "short": ["--tb=short", "-v"],
    "line": ["--tb=line"],
    "native": ["--tb=native", "-q"],
    "summary": ["--tb=no", "-vv"],
    "everything": ["-rA", "--xfail-tb", "--showlocals", "--color=yes", "--junitxml=colour.xml"],
    "uncaptured": ["-s", "-v"],
    "xdist": ["-n1", "-v", "--color=yes"],
}
# One process runs them all, so that torch is imported once.
DRIVER = """
    import contextlib, sys, unittest, pytest

    def into(name):
        return contextlib.redirect_stdout(open(f"{name}.log", "w", encoding="utf-8", buffering=1))

    for name, options in %r.items():
        with into(name):
            pytest.main(["-p", "no:cacheprovider", "tests", *options])
    with into("unittest"):
        unittest.main("test_real", testRunner=unittest.TextTestRunner(sys.stdout, verbosity=2), exit=False)
    with into("pytorch"):
        pytest.main(["-p", "no:cacheprovider", "pytorch/test_own.py"])
"""
PYTORCH = """
    import unittest

    import torch
    from torch._dynamo.utils import same

    EXACT = torch.zeros(2000, dtype=torch.float64)

    def test_ratio(): assert same(EXACT.float() + 0.01, EXACT.float() - 0.03, EXACT)
    def test_cosine(): assert same(torch.ones(4), -torch.ones(4), cos_similarity=True)
    def test_tolerance(): assert same(torch.ones(4), -torch.ones(4), tol=0.01)

    class TestLoop(unittest.TestCase):
        def test_steps(self):
            for step in (1e-6, 3e-6):
                with self.subTest(step=step):
                    self.assertAlmostEqual(1 + step, 1.0)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"tests/test_real.py": SUITE, "pytorch/test_own.py": PYTORCH, "driver.py": DRIVER % STYLES}
    project = Project(tmp_path_factory.mktemp("runs"), files)
    done = project.python("driver.py", env={"COLUMNS": "80", "CI": "", "BUILD_NUMBER": ""})
    assert done.returncode == 0, done.stderr
    return project


def read(project, name):
    report = report_of((project.root / name).read_bytes())
    found = {f.test: (f.cause, f.max_abs, f.candidate and f.candidate.tolerance) for f in report.findings}
    return report, found


@pytest.mark.parametrize("name", [*(f"{style}.log" for style in STYLES), "junit.xml", "colour.xml"])
def test_every_style_of_pytest_report_gives_the_same_findings(project, name):
    report, found = read(project, name)
    assert found == {f"tests/test_real.py::{test}": expected for test, expected in EXPECTED.items()}
    assert len(report.findings) == report.counts.failed == len(EXPECTED)
    assert (report.counts.passed, report.counts.skipped) == (1, 1)


@pytest.mark.parametrize("style", ["long", "short", "native", "summary", "xdist", "unittest"])
def test_hard_wraps_change_nothing(project, style):
    text = (project.root / f"{style}.log").read_text(encoding="utf-8")
    for width in (72, 80, 100):
        assert outline(report_of(fold(text, width))) == outline(report_of(text)), width


@pytest.mark.parametrize("style", ["long", "short", "line", "native", "xdist"])
def test_a_paste_that_starts_inside_a_failure_gives_one_finding_for_each_test(project, style):
    lines = (project.root / f"{style}.log").read_text(encoding="utf-8").splitlines(keepends=True)
    starts = [at for at, line in enumerate(lines) if "Mismatched elements" in line or "relative difference" in line]
    for start in starts[::2]:
        findings = report_of("".join(lines[start:])).findings
        assert len(findings) == len(EXPECTED), start
        for finding in findings:
            _, error, candidate = EXPECTED[finding.test.partition("::")[2]]
            assert not finding.candidate or (finding.max_abs == error and candidate), start


def test_unittest(project):
    assert read(project, "unittest.log")[1] == UNITTEST


def test_dynamo_numbers_come_from_what_the_test_logged(project):
    findings = {f.test.partition("::")[2]: f for f in read(project, "pytorch.log")[0].findings}
    ratio = findings["test_ratio"]
    assert (ratio.rmse, ratio.ref_rmse, ratio.multiplier, ratio.candidate.multiplier) == (0.03, 0.01, 2, 5)
    assert (findings["test_cosine"].cause, findings["test_cosine"].candidate) == ("excess", None)
    assert (findings["test_tolerance"].atol, findings["test_tolerance"].candidate) == (0.01, None)


def test_subtests_share_the_candidate_that_suits_them_all(project):
    findings = [f for f in read(project, "pytorch.log")[0].findings if "TestLoop" in f.test]
    assert [finding.max_abs for finding in findings] == pytest.approx([1e-6, 3e-6])
    assert [finding.candidate.atol for finding in findings] == [5e-6, 5e-6]
