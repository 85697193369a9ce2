"""Suspects and repairs from a real run: in Triton kernels, and in a project's code before its tests'."""

import pytest

from support.project import Project

KERNELS = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def norm_kernel(X, Y, N, stride, eps, MASKED: tl.constexpr, BLOCK: tl.constexpr):
        columns = tl.arange(0, BLOCK)
        row, mask = tl.program_id(0), columns < N
        pointers = X + row * stride + columns  # <stride>
        x = tl.load(pointers, mask=mask, other=0.0)
        centred = x - tl.sum(x, 0) / N  # <padding>
        if MASKED:
            centred = tl.where(mask, centred, 0.0)
        scale = tl.rsqrt(tl.sum(centred * centred, 0) / N + eps)  # <epsilon>
        tl.store(Y + row * N + columns, centred * scale, mask=mask)

    def norm(x, eps=None, masked=True, stride=None):
        y = torch.empty_like(x)
        norm_kernel[(len(x),)](x, y, x.shape[1], stride or x.shape[1], eps or 1e-5, masked, 32)
        return y

    @triton.jit
    def causal_kernel(S, Y, N: tl.constexpr):
        at = tl.arange(0, N)
        scores = tl.load(S + at[:, None] * N + at[None, :])
        visible = at[:, None] + 1 >= at[None, :]  # <diagonal>
        weights = tl.where(visible, tl.exp(scores), 0.0)
        tl.store(Y + at[:, None] * N + at[None, :], weights / tl.sum(weights, 1)[:, None])

    def causal(scores):
        y = torch.empty_like(scores)
        causal_kernel[(1,)](scores, y, len(scores))
        return y

    def unit(x):
        return x * torch.rsqrt(x.pow(2).mean() + 1e-2)  # <stored>

    def gate(x):
        return (x * 1.7).sigmoid()  # <swapped>
"""
TESTS = """
    import pytest, torch, kernels
    from torch.testing import assert_close

    OPTIONS = {"epsilon": {"eps": 1e-3}, "padding": {"masked": False}, "stride": {"stride": 10}}

    @pytest.mark.parametrize("name", OPTIONS)
    def test(name):
        x = torch.randn(4, 20)
        assert_close(kernels.norm(x, **OPTIONS[name]), torch.layer_norm(x, (20,)))

    def test_diagonal():
        scores = torch.randn(8, 8)
        assert_close(kernels.causal(scores), scores.masked_fill(torch.ones(8, 8).triu(1) > 0, -torch.inf).softmax(1))

    @pytest.mark.parametrize("scale", [1, 4, 12])
    def test_stored(scale):
        out = kernels.unit(torch.tensor([1.0, 2.0, 3.0]) * scale)
        assert_close(out, torch.tensor([0.462910, 0.925820, 1.388730]), atol=1e-6, rtol=0)

    def test_swapped():
        x = torch.randn(64)
        assert_close((x * 1.702).sigmoid(), kernels.gate(x))
"""


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("suspects"), {"kernels.py": KERNELS, "test_it.py": TESTS})
    project.run(env={"TRITON_INTERPRET": "1"})
    return {
        finding["test"].removeprefix("test_it.py::test").strip("_[]"): finding
        for finding in project.report()["findings"]
    }


@pytest.mark.parametrize(
    ("name", "evidence", "change"),
    [
        ("epsilon", "repair", ("0.001", "1e-05")),
        ("padding", "repair", ("no mask", "mask to 0")),
        ("diagonal", "repair", ("mask", "mask one element narrower")),
        ("stride", "unread-input", None),
        ("swapped", "repair", ("1.7", "1.702")),
    ],
)
def test_the_first_suspect_is_the_projects_faulty_line(findings, name, evidence, change):
    (line,) = (number for number, text in enumerate(KERNELS.splitlines(), 1) if text.endswith(f"# <{name}>"))
    finding = findings[name]
    suspect = finding["suspects"][0]
    assert (finding["cause"], suspect["file"], suspect["line"], suspect["evidence"]) == (
        "logic",
        "kernels.py",
        line,
        evidence,
    )
    assert finding["repair"] == (change and {"file": "kernels.py", "line": line, "old": change[0], "new": change[1]})


def test_one_bug_against_stored_values_is_one_group_however_faint(findings):
    stored = [finding for name, finding in findings.items() if name.startswith("stored")]
    assert len(stored) == 3 and len({finding["group"] for finding in stored}) == 1
    assert {finding["suspects"][0]["source"].partition("#")[2] for finding in stored} == {" <stored>"}
