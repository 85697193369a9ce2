"""Unstable formulas, their remedies, and where two sides diverge. `benchmarks/field` has many more."""

import copy
import inspect

import numpy as np
import pytest
import torch
from torch import nn, randn

from tolbot.shadow.direct import diagnose

pytestmark = pytest.mark.quick


def verdict_on(case):
    torch.manual_seed(0)
    (verdict,) = diagnose(case)
    return verdict


def close(actual, expected, atol=1e-6):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=0)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def mean_loss(losses):
    total = torch.zeros_like(losses[0])
    for loss in losses:
        total = total + loss
    return total / len(losses)


def test_a_remedy_names_the_variable_and_its_line():
    verdict = verdict_on(lambda: close(mean_loss(x := torch.rand(256, 32).half()), x.double().mean(0), atol=6e-4))
    line = line_of(mean_loss, "total + loss")
    assert (verdict.cause, verdict.reason, verdict.remedy.line) == ("unstable", "narrow-sum", line)
    assert (
        verdict.remedy.text
        == f"Compute `total` in float32 at test_instability.py:{line}, inputs included, and the check passes as it is."
    )


def test_a_remedy_that_cannot_pass_the_check_says_what_it_does():
    verdict = verdict_on(lambda: close(mean_loss(x := torch.rand(256, 32).half()), x.double().mean(0), atol=1e-9))
    assert "and the error falls" in verdict.remedy.text


def test_a_short_sum_is_a_choice():
    verdict = verdict_on(lambda: close(mean_loss(x := torch.rand(16, 32).half()), x.double().mean(0)))
    assert (verdict.cause, verdict.reason) == ("rounding", None)


def test_a_residual_stream_is_no_running_sum():
    def stream(x, weights):
        for weight in weights:
            x = x + nn.functional.layer_norm(x, (32,)) @ weight
        return x

    def case():
        x, weights = randn(8, 32).bfloat16(), (randn(96, 32, 32) / 200).bfloat16()
        close(stream(x, weights), stream(x.double(), weights.double()))

    assert verdict_on(case).reason is None


@pytest.mark.parametrize(("least", "reason"), [(0.5, None), (0.05, "lossy-formula"), (0.001, "unstable-formula")])
def test_a_round_trip_that_loses_digits_gets_no_suggestion(least, reason):
    verdict = verdict_on(lambda: close((angle := least * (1 + torch.rand(200))).cos().acos(), angle, atol=1e-12))
    assert verdict.reason == reason


def test_the_ratio_alone_decides_where_no_pattern_fits():
    def drop(x):
        return 1 - x.cos()

    verdict = verdict_on(lambda: close(drop(x := torch.rand(64) / 100), drop(x.double()), atol=1e-10))
    assert (verdict.cause, verdict.reason) == ("unstable", "unstable-formula")
    assert verdict.remedy.line == line_of(drop, "cos")


def test_an_unstable_reference_gets_a_remedy_and_no_suggestion():
    def case():
        x = randn(32, 256) + 100
        out, expected = x.var(-1, correction=0), x.square().mean(-1) - x.mean(-1).square()
        close(out, expected)

    verdict = verdict_on(case)
    assert (verdict.cause, verdict.remedy.line) == ("unstable", line_of(case, "x.square()"))
    assert "The fix belongs in the reference" in verdict.explanation


def test_a_gram_matrix_is_unstable_however_its_roundings_fall():
    def case():
        a = torch.linalg.qr(randn(96, 10))[0] * torch.logspace(0, -2.7, 10) @ torch.linalg.qr(randn(10, 10))[0]
        close(torch.linalg.eigvalsh(a.T @ a).flip(0).sqrt(), torch.linalg.svdvals(a.double()), atol=1e-9)

    torch.manual_seed(0)
    assert {verdict.cause for _ in range(20) for verdict in diagnose(case)} == {"unstable"}


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (lambda a: torch.linalg.svdvals(a.double()), "cancellation"),
        (lambda a: torch.from_numpy(np.linalg.svd(a.double().numpy(), compute_uv=False)), "lossy-formula"),
        (lambda a: torch.linalg.eigvalsh(a.double().T @ a.double()).flip(0).sqrt(), None),
    ],
)
def test_a_matrix_built_for_a_solver_is_excused_only_if_the_other_side_builds_it_too(reference, reason):
    def case():
        a = torch.linalg.qr(randn(64, 12))[0] * torch.logspace(0, -2.7, 12) @ torch.linalg.qr(randn(12, 12))[0]
        close(torch.linalg.eigvalsh(a.T @ a).flip(0).sqrt(), reference(a), atol=1e-9)

    assert verdict_on(case).reason == reason


@pytest.mark.parametrize(("dtype", "cause"), [(torch.float32, "rounding"), (torch.float64, "logic")])
def test_a_scalar_in_float32_is_a_convention_only_on_a_side_that_is_no_wider(dtype, cause):
    def case():
        x, beta = randn(64).to(dtype), 0.9990000128746033
        close((1 - beta) * x, (1 - 0.999) * x.double(), atol=1e-12)

    assert verdict_on(case).cause == cause


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.scale = nn.LayerNorm(16), nn.Linear(16, 16), 0.5

    def forward(self, x):
        normed = self.norm(x)
        return x + self.linear(normed).tanh() * self.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(6)))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    ("module", "setting", "value", "text"),
    [
        ("layers.4.norm", "eps", 1e-2, "self.norm(x)"),
        ("layers.0.norm", "eps", 1e-2, "self.norm(x)"),
        ("layers.2", "scale", 0.51, "self.scale"),
    ],
)
def test_the_sides_diverge_at_the_module_that_was_changed(module, setting, value, text):
    def case():
        reference, x = Net(), randn(8, 16)
        net = copy.deepcopy(reference).half()
        setattr(net.get_submodule(module), setting, value)
        close(net(x.half()), reference(x))

    parts_at = verdict_on(case).parts_at
    assert (parts_at.module, parts_at.file, parts_at.line) == (
        module,
        "test_instability.py",
        line_of(Block.forward, text),
    )


def test_sides_that_share_no_structure_name_no_place():
    def case():
        x = randn(8, 16)
        close(x.sin().cumsum(0), nn.functional.layer_norm(x, (16,)))

    verdict = verdict_on(case)
    assert (verdict.cause, verdict.parts_at, verdict.suspects[0].evidence) == ("logic", None, "nothing-agrees")
