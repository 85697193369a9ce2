"""Compiled functions run in float64, with the real Inductor."""

import pytest
import torch
import torch.nn.functional as F

from support.compiler import needs_a_compiler
from tolbot.shadow.direct import diagnose

pytestmark = needs_a_compiler


def block(x, eps):
    return F.gelu(F.layer_norm(x, (64,), eps=eps)).softmax(-1)


compiled = torch.compile(block, dynamic=False)


def verdicts_on(eps):
    def case():
        x, weights = (torch.randn(16, 64) / 8).half().requires_grad_(), torch.randn(16, 64).half()
        wide = x.detach().double().requires_grad_()
        out, expected = compiled(x, eps), block(wide, 1e-5)
        out.backward(weights)
        expected.backward(weights.double())
        torch.testing.assert_close(out.double(), expected, atol=1e-8, rtol=0)
        torch.testing.assert_close(x.grad.double(), wide.grad, atol=1e-8, rtol=0)

    torch.manual_seed(0)
    return diagnose(case)


@pytest.mark.parametrize(("eps", "cause"), [(1e-5, "rounding"), (2e-5, "logic")])
def test_the_graph_runs_in_float64_forward_and_backward(eps, cause):
    verdicts = verdicts_on(eps)
    assert [(v.cause, "cannot be run in float64" in v.explanation) for v in verdicts] == [(cause, False)] * 2, verdicts


def test_wrong_generated_code_is_excess(monkeypatch):
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "cos", staticmethod(overrides.sin))

    def case():
        x = torch.randn(64)
        torch.testing.assert_close(torch.compile(lambda x: x + x.cos() / 4096)(x), x + x.cos() / 4096)

    (verdict,) = diagnose(case)
    assert (verdict.cause, verdict.operator) == ("excess", "torch.compile")
