"""A verdict doesn't depend on how the comparison is written."""

import textwrap

import pytest
import torch

from support.samples import load_module
from tolbot.shadow.direct import diagnose

pytestmark = pytest.mark.quick

MODULE = """
import io, math, pickle, unittest
import numpy as np, pytest, torch
import torch.nn.functional as F

ATOL, RTOL = 1e-9, 1e-8

def array(tensor):
    return tensor.double().numpy()

def gap(u, v):
    d = u.double() - v.double()
    return (d * d).mean().sqrt().item()

def below(value, limit):
    assert value < limit

def results():
{results}

def check():
    {first}, {second} = results()
{spelling}
"""
# Each gives a result and its reference, under the reason that it should get.
RESULTS = {
    "rounding in bfloat16": (
        None,
        "x = torch.randn(6, 8, 32).bfloat16()\nreturn x.exp().sum(-1), x.double().exp().sum(-1)",
    ),
    "rounding in float32": (None, "x = torch.randn(6, 8, 32)\nreturn x.sin().sum(-1), x.double().sin().sum(-1)"),
    "a fault below the rounding": (
        "twins-differ",
        "x = torch.randn(6, 8, 256).bfloat16()\nreturn x.std(-1), x.double().std(-1, correction=0)",
    ),
    "a one-pass variance": (
        "cancellation",
        "x = torch.randn(6, 8, 64) + 100\nreturn (x * x).mean(-1) - x.mean(-1) ** 2, x.var(-1, correction=0)",
    ),
    "an unrolled sum": (
        "narrow-sum",
        "x = torch.rand(64, 3, 6, 8).half()\ntotal = 0\nfor p, q, r in x:\n"
        "    total = total + p\n    total = total + q\n    total = total + r\nreturn total, x.double().sum((0, 1))",
    ),
}
ELEMENTWISE = {
    "assert_close": "torch.testing.assert_close({a}.double(), {b}.double(), atol=ATOL, rtol=RTOL)",
    "an rtol term": "assert (({a} - {b}).abs() - RTOL * {b}.abs()).max() <= ATOL",
    "a limit for each element": "assert torch.all(torch.abs({a} - {b}) <= ATOL + RTOL * torch.abs({b}))",
    "a method for <=": "limit = RTOL * {b}.abs() + ATOL\nassert {a}.sub({b}).abs().le(limit).all()",
    "a quotient": "assert float((({a} - {b}).abs() / (ATOL + RTOL * {b}.double().abs())).max()) <= 1",
    "an rtol term in numpy": "p, q = array({a}), array({b})\nassert np.max(np.abs(p - q) - RTOL * np.abs(q)) <= ATOL",
    "an rtol term in Python": "pairs = zip({a}.flatten().tolist(), {b}.flatten().tolist())\n"
    "assert max(abs(p - q) - RTOL * abs(q) for p, q in pairs) <= ATOL",
    "math.isclose in a loop": "for p, q in zip({a}.flatten().tolist(), {b}.flatten().tolist()):\n"
    "    assert math.isclose(p, q, rel_tol=RTOL, abs_tol=ATOL)",
    "items in a loop": "for p, q in zip({a}.flatten(), {b}.flatten()):\n"
    "    assert abs(p.item() - q.item()) <= ATOL + RTOL * abs(q.item())",
    "a list": "assert {a}.flatten().tolist() == pytest.approx({b}.flatten().tolist(), abs=ATOL, rel=RTOL)",
    "a reversed transpose": "assert np.allclose(array({a}).T.ravel()[::-1], array({b}).T.ravel()[::-1], RTOL, ATOL)",
}
OTHERS = {
    "a mean": "assert ({a} - {b}).abs().mean() < ATOL",
    "a signed maximum": "assert ({a} - {b}).max() < ATOL",
    "a signed mean": "assert ({a} - {b}).double().mean().abs() < ATOL**2",
    "a ratio less one": "assert ({a}.double() / {b}.double() - 1).abs().max() < RTOL",
    "in place": "d = {a}.double().clone()\nd.sub_({b})\nassert d.abs_().max() < ATOL",
    "a relative norm": "assert np.linalg.norm(array({a}) - array({b})) / np.linalg.norm(array({b})) < RTOL",
    "a cosine": "assert F.cosine_similarity({a}.double().flatten(), {b}.double().flatten(), dim=0) > 1 - 4e-16",
    "a similarity by hand": "p, q = {a}.double(), {b}.double()\ndiff = 1 - 2 * (p * q).sum() / (p * p + q * q).sum()\n"
    "assert diff < 4e-16",
    "a loss function": "loss = F.mse_loss({a}.double(), {b}.double())\nassert loss < ATOL**2",
    "a metric with a plain name": "unittest.TestCase().assertLess(gap({a}, {b}), ATOL)",
    "a figure that is handed on": "below(({a} - {b}).abs().max().item(), ATOL)",
    "assert_array_less": "np.testing.assert_array_less(abs(array({a}) - array({b})), ATOL)",
    "a difference against zero": "d = {a} - {b}\ntorch.testing.assert_close(d, torch.zeros_like(d), atol=ATOL, rtol=0)",
    "a slice": "np.testing.assert_allclose(array({a})[1:, :-1].flatten(), array({b})[1:, :-1].flatten(), 0, ATOL)",
    "batches": "parts = [array(part) for part in {a}.split(3, 1)]\n"
    "np.testing.assert_allclose(np.concatenate(parts, 1), array({b}), 0, ATOL)",
    "rows gathered in turn": "rows = [(array(p), array(q)) for p, q in zip({a}, {b})]\n"
    "np.testing.assert_allclose(*(np.stack(side) for side in zip(*rows)), 0, ATOL)",
    "torch.save": "torch.save({a}, file := io.BytesIO())\nfile.seek(0)\n"
    "assert torch.allclose(torch.load(file).double(), {b}.double(), 0, ATOL)",
    "a pickle and a list": "p, q = pickle.loads(pickle.dumps({a})), torch.tensor({b}.tolist(), dtype={b}.dtype)\n"
    "assert torch.allclose(p.double(), q.double(), 0, ATOL)",
}
SPELLINGS = ELEMENTWISE | OTHERS
# The names of the result and the reference, and whether the reference comes first.
NAMINGS = [("out", "ref", False), ("expected", "memory", True), ("time_step", "y", True)]


def reason_for(folder, results, spelling, naming):
    first, second, swapped = naming
    a, b = (second, first) if swapped else (first, second)
    parts = {"results": results, "spelling": spelling.format(a=a, b=b)}
    path = folder / "test_spelled.py"
    path.write_text(
        MODULE.format(first=first, second=second, **{k: textwrap.indent(v, "    ") for k, v in parts.items()})
    )
    torch.manual_seed(0)
    (verdict,) = diagnose(load_module(path).check)
    assert verdict.reason or verdict.cause.is_rounding
    return verdict.reason, verdict.explanation


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("case", RESULTS)
def test_every_spelling_gives_the_same_reason(tmp_path, case, spelling):
    reason, results = RESULTS[case]
    naming = NAMINGS[(list(RESULTS).index(case) + list(SPELLINGS).index(spelling)) % len(NAMINGS)]
    found, explanation = reason_for(tmp_path, results, SPELLINGS[spelling], naming)
    assert found == reason, explanation


@pytest.mark.parametrize("naming", NAMINGS[:2], ids=["as written", "swapped"])
@pytest.mark.parametrize("spelling", ELEMENTWISE)
def test_an_rtol_asks_about_the_small_elements_however_it_is_written(tmp_path, spelling, naming):
    results = "x = torch.linspace(-12, 4, 48).view(6, 8) + torch.rand(6, 8)\nreturn (1 + x.exp()).log(), F.softplus(x)"
    found, explanation = reason_for(tmp_path, results, SPELLINGS[spelling].replace("ATOL", "1e-14"), naming)
    assert (found, "in its small elements" in explanation) == ("cancellation", True), explanation


RIGHT_AND_WRONG = "x = torch.randn(6, 8).half()\nreturn [(x * k).exp() for k in (1, 1.02)], x.double().exp()"


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        ("e = gap(bad, ref)\nassert e < 9\nf = gap(good, ref)\nassert f < 9\nassert e < ATOL", "twins-differ"),
        ("e = gap(good, ref)\nassert e < 9\nf = gap(bad, ref)\nassert f < 9\nassert e < ATOL", None),
        ("e = [np.abs(array(o) - array(ref)).max() for o in (bad, good)]\nassert max(e) < ATOL", "twins-differ"),
        (
            "assert max(abs(array(good) - array(ref)).max(), abs(np.subtract(array(bad), array(ref))).max()) < ATOL",
            "other-difference",
        ),
        ("leak = bad.sum().item()\nassert (good - ref).abs().max().item() + leak < ATOL", "other-difference"),
        ("assert max((good - ref).abs().max().item(), bad.min().item() / 1e6) < ATOL", "other-difference"),
        ("good[:, 6:] = 9\nassert (good - ref).abs()[:, :6].max() < ATOL", "other-difference"),
        ("good[:, 6:] = 9\nassert np.abs(array(good) - array(ref))[:, :6].max() < ATOL", "other-difference"),
        ("assert (bad - ref).abs()[:, :6].max() < ATOL", "twins-differ"),
    ],
)
def test_a_bound_is_judged_by_the_difference_that_its_metric_measures(tmp_path, spelling, reason):
    found, explanation = reason_for(tmp_path, RIGHT_AND_WRONG, spelling, ("(good, bad)", "ref", False))
    assert found == reason, explanation
