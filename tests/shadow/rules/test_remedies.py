"""Remedies that fix the cause: a cast that one side lacks, and stable forms. Triton's are in `interpreted_cases.py`."""

import inspect
import math

import pytest
import torch
from torch import rand, randn
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from tolbot.shadow.direct import diagnose

pytestmark = pytest.mark.quick


def verdicts_on(case):
    torch.manual_seed(0)
    return diagnose(case)


def remedy_for(case):
    (verdict,) = verdicts_on(case)
    return verdict.remedy.text if verdict.remedy else ""


def close(actual, expected, atol=1e-6, rtol=0):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=rtol)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def mlp(x, w, middle=torch.float32, end=torch.float32):
    hidden = gelu((x @ w).float())
    hidden = hidden.to(middle).float()
    mixed = (hidden @ w.float().T).tanh()
    return mixed.to(end).float()


def mlp_inputs():
    return randn(16, 64).bfloat16(), (randn(64, 128) / 10).bfloat16()


@pytest.mark.parametrize("lacking", ["actual", "expected"])
@pytest.mark.parametrize(
    ("casts", "made", "lacked"),
    [
        (["end"], ["to(end)"], ["mixed ="]),
        (["middle"], ["to(middle)"], ["gelu"]),
        (["middle", "end"], ["to(middle)", "to(end)"], ["gelu", "mixed ="]),
    ],
)
def test_a_cast_that_one_side_lacks_is_named(lacking, casts, made, lacked):
    def case():
        x, w = mlp_inputs()
        sides = mlp(x, w), mlp(x, w, **dict.fromkeys(casts, torch.bfloat16))
        close(*(sides if lacking == "actual" else reversed(sides)))

    (verdict,) = verdicts_on(case)
    made_at = " and ".join(f"to bfloat16 in `mlp()` at test_remedies.py:{line_of(mlp, text)}" for text in made)
    lacked_at = " and ".join(f"test_remedies.py:{line_of(mlp, text)}" for text in lacked)
    assert (verdict.cause.is_rounding, verdict.reason, verdict.remedy.line) == (True, None, line_of(mlp, lacked[0]))
    assert f"is cast {made_at}. Make the same cast (and back) in `{lacking}" in verdict.remedy.text
    assert f"at {lacked_at}, and the check passes as it is." in verdict.remedy.text


def test_a_cast_before_the_weight_and_one_after_it():
    def case(rounds):
        x, weight = randn(8, 64).bfloat16(), randn(64).bfloat16()
        normed = layer_norm(x.float(), (64,))
        fused = layer_norm(x.float(), (64,))
        fused = fused.bfloat16().float() if rounds else fused
        close((fused * weight.float()).bfloat16(), normed.bfloat16() * weight)

    text = remedy_for(lambda: case(False))
    assert f"at test_remedies.py:{line_of(case, 'fused =')}, and the check passes" in text
    assert not verdicts_on(lambda: case(True))


@pytest.mark.parametrize(("atol", "named"), [(1e-4, True), (1e-9, False)])
def test_a_cast_is_named_only_if_it_makes_the_check_pass(atol, named):
    def case():
        x = randn(16, 64).half()
        close(x.float().exp().half().float().sqrt(), x.float().exp().double().sqrt(), atol=atol)

    assert ("same cast" in remedy_for(case)) == named


def test_16_bit_arithmetic_is_no_missing_cast():
    assert "same cast" not in remedy_for(lambda: close((x := randn(16, 64)).half().exp() / 3, x.exp() / 3, atol=1e-4))


def test_no_cast_is_advised_inside_a_call_to_torch():
    def case():
        q, k, v = (randn(2, 8, 16).half() for _ in range(3))
        weights = (q.float() @ k.float().mT / 4).softmax(-1).half().float()
        close(weights @ v.float(), scaled_dot_product_attention(q.float(), k.float(), v.float()), atol=1e-5)

    assert remedy_for(case).startswith("Compute `weights`")


def test_a_stray_cast_is_not_one_to_copy():
    (verdict,) = verdicts_on(lambda: close((x := randn(16, 64)).exp().half().float() / 3, x.exp() / 3))
    assert (verdict.reason, "same cast" in verdict.remedy.text) == ("stray-cast", False)


@pytest.mark.parametrize("order", [1, -1])
def test_error_that_both_sides_share_is_not_blamed(order):
    def case():
        x, w = mlp_inputs()
        close(*(mlp(x, w, end=torch.float16), mlp(x, w))[::order])

    (verdict,) = verdicts_on(case)
    assert (verdict.operator, verdict.precision) == ("aten._to_copy", "float16")
    assert verdict.location == f"test_remedies.py:{line_of(mlp, 'to(end)')}"


def streamed_variance(x):
    total = squares = 0
    for part in x.chunk(4, -1):
        total, squares = total + part.sum(-1), squares + part.square().sum(-1)
    return (squares - total * total / 64) / 64


def far():
    return randn(8, 64) + 100


def small():
    return rand(16, 64) * 1e-3 + 1e-4


def low():
    return randn(16, 64) - 98


FORMS = {
    "mean of squares": ("centre", far, lambda x: (x * x).mean(-1) - x.mean(-1) ** 2),
    "streamed": ("centre", far, streamed_variance),
    "in place": ("centre", far, lambda x: x.pow(2).mean(-1).sub_(x.mean(-1).square()).clamp(min=0).sqrt()),
    "fused": ("centre", far, lambda x: torch.addcmul(x.square().mean(-1), m := x.mean(-1), m, value=-1)),
    "norm": ("centre", far, lambda x: -(x.mean(-1) ** 2) + x.norm(dim=-1) ** 2 / 64),
    "covariance": ("centre", far, lambda x: x.T @ x / 8 - torch.outer(x.mean(0), x.mean(0))),
    "log": ("log1p", small, lambda x: (1 + x).log()),
    "log2 of a difference": ("log1p", small, lambda x: (torch.ones_like(x) - x).log2()),
    "softplus": ("log1p", lambda: rand(16, 64) - 9, lambda x: x.exp().add_(1).log_()),
    "exp": ("expm1", small, lambda x: x.exp() - 1),
    "decay": ("expm1", small, lambda x: (1 - torch.exp2(-x * math.log2(math.e))) / x),
    "power": ("expm1", small, lambda x: math.e**x - (x + 1)),
    "softmax": ("maximum", low, lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
    "log-sum-exp": ("maximum", lambda: low() - 4, lambda x: x.exp().sum(-1).log()),
    "distances": (None, far, lambda x: (n := x.square().sum(-1))[:, None] + n - 2 * x @ x.T),
    "cosine": (None, small, lambda x: 1 - x.cos()),
    "a harmless log": (None, small, lambda x: (1 + (1 - x.cos()) / x**2).log()),
    "a harmless exp": (None, small, lambda x: ((1 - x.cos()) / x**2).exp() - 1),
    "saturated": (None, lambda: rand(16, 64) + 4, lambda x: (1 - x.tanh() ** 2).log()),
    "no cancellation": (None, lambda: rand(16, 64) - 0.5, lambda x: 1 - ((x * x).mean(-1) - x.mean(-1) ** 2).cos()),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_stable_form_is_named_where_its_steps_lose_the_accuracy(name):
    form, inputs, formula = FORMS[name]
    text = remedy_for(lambda: close(formula(x := inputs()), formula(x.double()), atol=1e-14))
    named = [word for word in ("centre", "log1p", "expm1", "maximum") if word in text]
    assert (text.startswith("Compute"), named) == (True, [form] if form else []), text


@pytest.mark.parametrize("sign", [1, -1])
def test_an_exponential_far_from_one_needs_no_expm1(sign):
    def case():
        x = (2 + 3 * rand(256)).half()
        target = (x.double().exp() + sign + rand(256) / 8).half()
        close(x.exp() + sign - target, x.double().exp() + sign - target.double(), atol=1e-3)

    text = remedy_for(case)
    assert "float32" in text and "expm1" not in text


def test_a_dequantized_weight_is_cast_and_not_its_scale():
    def case():
        x, codes, scale = randn(8, 128).bfloat16(), torch.randint(-9, 10, (16, 128), dtype=torch.int8), rand(16, 1)
        out = x @ (codes.float() * scale).bfloat16().T
        weight = codes.float() * scale
        torch.testing.assert_close(out, (x.float() @ weight.T).bfloat16())

    assert "after `mul` at" in remedy_for(case)
