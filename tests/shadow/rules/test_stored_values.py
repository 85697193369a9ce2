"""Stored values as one more rounded run, in this process."""

import json

import numpy as np
import pytest
import torch

from tolbot.shadow.direct import diagnose

pytestmark = pytest.mark.quick


def product(split=False, dtype=torch.bfloat16):
    """Some logits, summed whole, or in two parts as a split-K kernel would."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(size, generator=generator).to(dtype) for size in ((4, 256), (256, 16)))
    y = x[:, :100] @ w[:100] + x[:, 100:] @ w[100:] if split else x @ w
    return (y / 16).float()[0]


def verdict_on(values, form="tensor", dtype=torch.bfloat16, atol=1e-4):
    def as_tensor():
        torch.testing.assert_close(product(dtype=dtype), torch.tensor(values), atol=atol, rtol=0)

    def first():
        torch.testing.assert_close(torch.tensor(values), product(dtype=dtype), atol=atol, rtol=0)

    [verdict] = diagnose({"tensor": as_tensor, "first": first}[form])
    return verdict


def printed(values, style=".4f"):
    return [float(format(value, style)) for value in values.tolist()]


@pytest.mark.parametrize("form", ["tensor", "first"])
def test_another_order_of_summation_is_rounding(form):
    verdict = verdict_on(printed(product(split=True)), form)
    assert (verdict.cause, verdict.reason) == ("rounding", None), verdict.explanation


def test_the_values_that_are_printed_would_pass():
    text = verdict_on(printed(product(split=True))).explanation.partition("Today's values are `")[2]
    values = torch.tensor(eval(text.partition("`")[0]))
    torch.testing.assert_close(product(), values, atol=1e-4, rtol=0)


def test_digits_in_scientific_notation_explain_their_own_rounding():
    verdict = verdict_on(printed(product(dtype=torch.float32), ".4e"), dtype=torch.float32, atol=1e-6)
    assert verdict.cause.is_rounding and not verdict.reason, verdict.explanation


@pytest.mark.parametrize(("moved", "words"), [(lambda y: y + 0.003, "above"), (lambda y: y * 0.996, "closer to zero")])
def test_values_that_all_lie_to_one_side_get_no_offer(moved, words):
    verdict = verdict_on(printed(moved(product())))
    assert verdict.reason == "stored-in-doubt" and words in verdict.explanation, verdict.explanation


def test_values_beyond_the_allowance_are_a_bug():
    values = product(split=True)
    values[3] += 0.1
    assert verdict_on(printed(values)).cause == "logic"


def test_exact_values_are_no_rounded_run():
    def test():
        x = torch.linspace(0.3, 0.9, 7).bfloat16()
        torch.testing.assert_close((x * 1.006 / x).float(), torch.tensor([1.0] * 7), atol=1e-4, rtol=0)

    [verdict] = diagnose(test)
    assert not verdict.cause.is_rounding


def in_percent():
    expected = torch.tensor(PERCENTAGES) * 1e-2
    torch.testing.assert_close(product(), expected, atol=1e-4, rtol=0)


PERCENTAGES = json.loads(json.dumps(printed(product(split=True) * 100, ".2f")))


def test_values_in_another_unit_are_a_rounded_run_too():
    [verdict] = diagnose(in_percent)
    assert (verdict.cause, verdict.reason) == ("rounding", None), verdict.explanation


def loaded_array():
    np.testing.assert_allclose(product(dtype=torch.float32).numpy(), np.load("golden.npy"), rtol=0, atol=1e-9)


def test_a_loaded_float64_array_is_a_rounded_run_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("golden.npy", product(split=True, dtype=torch.float32).numpy().astype(float))
    [verdict] = diagnose(loaded_array)
    assert (verdict.cause, verdict.reason) == ("rounding", None), verdict.explanation
