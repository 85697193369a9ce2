"""Operators of Liger-Kernel and flash-linear-attention against their formulas in float64, with tight tolerances."""

import pytest
import torch
import torch.nn.functional as F
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import layer_norm as fla_layer_norm
from fla.ops.delta_rule import fused_recurrent_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.linear_attn import chunk_linear_attn
from fla.ops.simple_gla import fused_recurrent_simple_gla
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.jsd import LigerJSDFunction
from liger_kernel.ops.kl_div import LigerKLDivLossFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.poly_norm import LigerPolyNormFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import randn

ROWS, WIDTH, STEPS = 4, 1000, 16


def unit(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def angles(x):
    turns = torch.outer(torch.arange(STEPS), 10000 ** -(torch.arange(16) / 16)).repeat(1, 2)[None]
    return turns.cos().to(x.dtype), turns.sin().to(x.dtype)


def rotated(q):
    cos, sin = angles(q)
    return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * sin


def jensen_shannon(log_q, log_p):
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / (2 * len(log_q))


def gated_sum(x, g):
    states = [x[:, 0]]
    for step in range(1, STEPS):
        states.append(g[:, step].exp() * states[-1] + x[:, step])
    return torch.stack(states, 1)


def linear_attention(q, k, v, g=None):
    scores = torch.einsum("bthd,bshd->bhts", q, k).tril() * q.shape[-1] ** -0.5
    if g is not None:
        decay = g.cumsum(1).transpose(1, 2)
        scores = scores * (decay[..., None] - decay[..., None, :]).tril().exp()
    return torch.einsum("bhts,bshd->bthd", scores, v)


def delta_rule(q, k, v, beta):
    state, outputs = q.new_zeros(1, 1, 32, 32), []
    for step in range(STEPS):
        key = k[:, step, :, :, None]
        state = state + key * (beta[:, step, :, None] * (v[:, step] - (state * key).sum(-2)))[..., None, :]
        outputs.append((state * q[:, step, :, :, None]).sum(-2) * 32**-0.5)
    return torch.stack(outputs, 1)


def rows(count=1):
    return [randn(ROWS, WIDTH) for _ in range(count)]


def heads(steps=STEPS):
    return [randn(1, steps, 1, 32), F.normalize(randn(1, steps, 1, 32), dim=-1), randn(1, steps, 1, 32)]


def distributions():
    return [x.log_softmax(-1) for x in rows(2)]


LABELS = torch.arange(ROWS) * 7
# The inputs, the operator, and its formula.
OPERATORS = {
    "rms_norm": (
        lambda: [randn(ROWS, WIDTH) / 8, randn(WIDTH)],
        lambda x, w: LigerRMSNormFunction.apply(x, w, 1e-6, 0.0, "llama", False),
        lambda x, w: unit(x) * w,
    ),
    "fused_add_rms_norm": (
        lambda: [*rows(2), randn(WIDTH)],
        lambda x, r, w: LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-6)[0],
        lambda x, r, w: unit(x + r) * w,
    ),
    "layer_norm": (
        lambda: [*rows(), randn(WIDTH), randn(WIDTH)],
        lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
    ),
    "group_norm": (
        lambda: [randn(2, 4, 256) / 8, randn(4), randn(4)],
        lambda x, w, b: LigerGroupNormFunction.apply(x, w, b, 4, 2, 1e-5),
        lambda x, w, b: F.group_norm(x, 2, w, b),
    ),
    "poly_norm": (
        lambda: [*rows(), randn(3), randn(())],
        lambda x, w, b: LigerPolyNormFunction.apply(x, w, b, 1e-6, False),
        lambda x, w, b: w[0] * unit(x**3) + w[1] * unit(x**2) + w[2] * unit(x) + b,
    ),
    "softmax": (lambda: [2 * randn(ROWS, 1021)], LigerSoftmaxFunction.apply, lambda x: x.softmax(-1)),
    "swiglu": (lambda: rows(2), LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b),
    "geglu": (lambda: rows(2), LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b),
    "relu_squared": (rows, LigerReLUSquaredFunction.apply, lambda x: x.relu().square()),
    "rope": (
        lambda: [randn(1, 2, STEPS, 32)],
        lambda q: LigerRopeFunction.apply(q, q.detach().clone(), *angles(q))[0],
        rotated,
    ),
    "cross_entropy": (
        rows,
        lambda x: LigerCrossEntropyFunction.apply(x, LABELS, None, -100, 0.0, 0.1, "none")[0],
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1, reduction="none"),
    ),
    "kl_div": (
        lambda: [distributions()[0], rows()[0].softmax(-1)],
        lambda x, p: LigerKLDivLossFunction.apply(x, p.detach(), "none"),
        lambda x, p: F.kl_div(x, p, reduction="none"),
    ),
    "jsd": (distributions, lambda q, p: LigerJSDFunction.apply(q, p.detach()), jensen_shannon),
    "l2norm": (
        lambda: [randn(ROWS, 64) / 64],
        l2norm,
        lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
    ),
    "fla_layer_norm": (
        lambda: [*rows(), randn(WIDTH), randn(WIDTH)],
        lambda x, w, b: fla_layer_norm(x, w, b, eps=1e-5),
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
    ),
    "hgrn": (
        lambda: [randn(1, STEPS, 64), F.logsigmoid(randn(1, STEPS, 64))],
        lambda x, g: fused_recurrent_hgrn(x, g)[0],
        gated_sum,
    ),
    "simple_gla": (
        lambda: [*heads(), F.logsigmoid(randn(1, STEPS, 1))],
        lambda q, k, v, g: fused_recurrent_simple_gla(q, k, v, g)[0],
        linear_attention,
    ),
    "delta_rule": (
        lambda: [*heads(), torch.rand(1, STEPS, 1)],
        lambda q, k, v, beta: fused_recurrent_delta_rule(q, k, v, beta)[0],
        delta_rule,
    ),
    "chunk_linear_attn": (
        lambda: heads(128),
        lambda q, k, v: chunk_linear_attn(q, k, v, normalize=False)[0],
        linear_attention,
    ),
}


def result(function, inputs, dtype, part):
    """Some operators work in place, so each gets copies."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs[1:]]
    output = function(*(leaf.clone() for leaf in leaves))
    if part == "forward":
        return output.detach()
    weights = inputs[0][: output.numel()].view(output.shape)
    return torch.autograd.grad(output, leaves[0], weights.to(output.dtype, copy=True))[0]


@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name, dtype, part):
    draw, operator, formula = OPERATORS[name]
    dtype = getattr(torch, dtype)
    inputs = [x.to(dtype) for x in (randn(8192), *draw())]
    actual, expected = result(operator, inputs, dtype, part), result(formula, inputs, torch.float64, part)
    torch.testing.assert_close(actual.double(), expected, atol=torch.finfo(dtype).eps * 1e-5, rtol=0)
