"""The verdicts on tokens, indices and codes, for each function of `samples/choices.py`."""

import importlib.util
import marshal
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tolbot.model.causes import Cause
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape import exported_integers

SAMPLES = Path(__file__).parents[1] / "samples" / "choices.py"
spec = importlib.util.spec_from_file_location("choices", SAMPLES)
choices = importlib.util.module_from_spec(spec)
spec.loader.exec_module(choices)
CASES = [name for name in vars(choices) if name.partition("_")[0] in set(Cause)]


@cache
def verdict_of(name):
    [verdict] = diagnose(getattr(choices, name), tries_edits="position" in name)
    return verdict


@pytest.mark.parametrize("name", CASES)
def test_cause(name):
    assert verdict_of(name).cause == name.partition("_")[0], verdict_of(name).explanation


@pytest.mark.parametrize("name", ["tie_of_nested_lists_of_the_top_k", "tie_in_generations_through_python"])
def test_small_integers_are_traced_where_python_always_shares_them(name, monkeypatch):
    as_in_python_3_14 = SimpleNamespace(loads=lambda data: marshal.loads(data) + 0)
    monkeypatch.setattr(exported_integers, "marshal", as_in_python_3_14)
    assert [verdict.cause for verdict in diagnose(getattr(choices, name))] == [Cause.TIE]


def test_a_tie_gives_the_position_both_choices_and_their_gap_in_float64():
    out, ref = choices.head(choices.BF16).argmax(-1), choices.head().argmax(-1)
    rows = (out != ref).nonzero()[:, 0].tolist()
    first, logits = rows[0], choices.head()[rows[0]]
    verdict = verdict_of("tie_of_tensors")
    assert re.search(rf"at \[{first}\], \S+ has {out[first]} and \S+ has {ref[first]},", verdict.explanation)
    assert f"are {logits[ref[first]] - logits[out[first]]:.2g} apart" in verdict.explanation
    assert f"at {len(rows) - 1} more positions" in verdict.explanation
    assert "Compare the ranked values" in verdict.advice


@pytest.mark.parametrize("name", ["tie_in_a_batch_of_generations", "tie_in_generations_through_python"])
def test_a_generation_is_judged_at_its_first_difference(name):
    out, ref = (choices.generate(model, end=-1) for model in choices.models())
    first, *later = (out != ref).nonzero().tolist()
    assert f"at {first}," in verdict_of(name).explanation
    assert f"{sum(row == first[0] for row, _ in later)} later differences follow" in verdict_of(name).explanation


@pytest.mark.parametrize("name", ["logic_of_a_wrong_position", "logic_of_a_wrong_position_through_python"])
def test_a_wrong_position_is_found(name):
    assert "torch.arange(tokens.shape[-1]) + shift" in verdict_of(name).suspects[0].source


def test_a_fault_after_ties_is_reported_at_its_own_position():
    assert "At [95]," in verdict_of("logic_in_a_late_row_after_ties").explanation


@pytest.mark.parametrize("name", ["tie_of_float8_codes", "tie_of_float8_codes_as_floats"])
def test_float8_results_are_counted_in_codes(name):
    assert "the float8_e4m3fn results are one code apart" in verdict_of(name).explanation
