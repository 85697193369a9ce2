"""The promise holds for every comparator: rounding gets an offer, and a 1% fault gets none."""

import textwrap

import pytest

from support.project import Project

COMPARATORS = ["own", "same", "approx", "bound", "bound_on_opaque", "bound_by_reference"]
SUITE = f"""
    import ctypes, pytest, torch
    from torch._dynamo.utils import same as dynamo_same
    from kernels import verify

    def own(out, plain, ref):
        verify(out, plain)

    def same(out, plain, ref):
        assert dynamo_same(plain, out, ref)

    def approx(out, plain, ref):
        assert out.abs().max().item() == pytest.approx(ref.abs().max().item(), abs=1e-9)

    def bound(out, plain, ref):
        err = (out - ref).abs().max().item()
        assert err < 1e-4

    def bound_on_opaque(out, plain, ref):
        copy = torch.empty_like(out)
        ctypes.memmove(copy.data_ptr(), out.data_ptr(), out.nbytes)
        bound(copy, plain, ref)

    def bound_by_reference(out, plain, ref):
        assert (out - ref).abs().max() <= 1.01 * (plain - ref).abs().max()

    @pytest.mark.parametrize("scale", [1, 1.01])
    @pytest.mark.parametrize("comparator", {COMPARATORS})
    def test_sum(comparator, scale):
        x = torch.randn(1024, 64).half()
        # `same` passes a sum of fewer parts, and one element of a sum of that many is `unstable`.
        width = 3 if comparator == "same" else 16
        out = sum(part.sum(1) for part in x.split(width, 1))
        globals()[comparator](out * scale, x.sum(1), x.double().sum(1))

    def sums(terms, bug):
        x = torch.rand(8, terms).bfloat16()
        return x[:, : terms // 8 * 8 if bug else terms].sum(-1), x.float().sum(-1)

    @pytest.mark.parametrize("name", ["joined", "joined-bug"])
    def test_worst_of_several(name):
        pairs = [sums(terms, "bug" in name) for terms in (13, 4096)]
        worst = max((out - ref).abs().max().item() for out, ref in pairs)
        assert worst < (1e-2 if "bug" in name else 2e-2)
"""
KERNELS = """
    def verify(first, second, atol=1e-5, rtol=1e-3):
        if ((first - second).abs() > atol + rtol * second.abs()).any():
            raise AssertionError("they differ")
"""


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    settings = '[tool.tolbot]\ncomparators = ["kernels:verify"]\n'
    files = {"tests/test_it.py": SUITE, "kernels.py": KERNELS, "pyproject.toml": settings}
    project = Project(tmp_path_factory.mktemp("diagnosed"), files)
    project.run()
    return {finding["test"].partition("[")[2][:-1]: finding for finding in project.report()["findings"]}


@pytest.mark.parametrize("comparator", ["own", "same", "approx"])
def test_rounding_gets_a_suggestion(diagnosed, comparator):
    finding = diagnosed[f"{comparator}-1"]
    assert (finding["cause"], finding["suggestion"]["check"]) == ("rounding", finding["check"])


@pytest.mark.parametrize("comparator", ["bound", "bound_by_reference"])
def test_rounding_under_a_bound_gets_a_confirmed_edit(diagnosed, comparator):
    finding = diagnosed[f"{comparator}-1"]
    assert (finding["cause"], finding["suggestion"], finding["diagnosis"]["confirmed"]) == ("rounding", None, True)
    assert "In the source, change" in finding["diagnosis"]["advice"]
    assert "bound-in-code" in finding["reasons"]


@pytest.mark.parametrize("comparator", COMPARATORS)
def test_a_fault_gets_nothing(diagnosed, comparator):
    finding = diagnosed[f"{comparator}-1.01"]
    assert finding["cause"] == ("excess" if comparator == "bound_on_opaque" else "logic")
    assert (finding["suggestion"], finding["candidate"], finding["diagnosis"].get("advice")) == (None, None, None)


def test_an_edit_warns_of_a_fault_that_shares_the_bound(diagnosed):
    assert diagnosed["bound-1"]["diagnosis"]["advice"].startswith("Don't widen this bound as it is")
    assert (diagnosed["bound-1"]["edit"], diagnosed["bound-1"]["reasons"]) == (None, ["shared-bound", "bound-in-code"])
    assert diagnosed["joined"]["diagnosis"]["advice"].startswith("No entry reaches")
    edit = diagnosed["joined"]["edit"]
    assert edit["old"] in textwrap.dedent(SUITE).splitlines()[edit["line"] - 1]
    assert float(edit["new"]) == diagnosed["joined"]["diagnosis"]["proposed"]["atol"]


def test_a_bound_on_the_worst_of_several_errors_must_verify_them_all(diagnosed):
    assert (diagnosed["joined"]["cause"], diagnosed["joined-bug"]["cause"]) == ("rounding", "unverified")
    assert "may also cover the difference at tests/test_it.py:" in diagnosed["joined-bug"]["message"]
