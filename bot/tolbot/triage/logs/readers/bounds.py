"""The messages of hand-written bounds: `assert error < limit`, `assertLess`, and libraries' own words for them.

No entry applies to such a bound, and a log doesn't show which side is the limit, so none gets a candidate.
"""

import math
import re

from tolbot.model.causes import Cause
from tolbot.triage.logs.arithmetic import value_of
from tolbot.triage.logs.phrases import Fields, Phrase, refusal

_BY_HAND = "The test hard-codes this bound, so tolerances.json cannot change it."
# flash-attention allows a small multiple of a baseline's error. This many times that allowance is not rounding.
_FAR = 10
# A baseline that happens to be exact says nothing of rounding.
_MULTIPLE = re.compile(r"\(+\d(?:\.\d+)? ?\* ?(?:tensor\()?[0.]*[1-9]")


def _sides(fields: Fields) -> Fields | None:
    """Evaluates both sides of a printed inequality. Returns None if one is not a number, or if it plainly holds."""
    left, right = value_of(fields["left"]), value_of(fields["right"])
    if left is None or right is None:
        return None
    upper = fields["sign"].startswith(("<", "less"))
    # One that plainly holds is source code, or the first half of a chain. Tensors print few digits.
    if (right - left if upper else left - right) > 0.1 * abs(right):
        return None
    return {"sides": (left, right), "upper": upper, "of_baseline": bool(_MULTIPLE.match(fields["right"]))}


def _unittest(fields: Fields) -> Fields | None:
    """Reads unittest's inequality, unless it is from torch 1.2's `assertEqual`, which has a phrase of its own."""
    legacy = fields["left"].startswith("tensor(") and fields["sign"].replace(" ", "") == "lessthanorequalto"
    return None if legacy and fields["right"][0].isdigit() else _sides(fields)


def _score(fields: Fields) -> Fields | None:
    score = value_of(fields["score"])
    return None if score is None else {"score": score}


def _mean(fields: Fields) -> Fields:
    if not math.isfinite(fields["mean"]):
        return fields | {"cause": Cause.NONFINITE, "why": "Actual or expected is NaN or infinite."}
    why = f"The mean relative difference is {fields['mean']:.3g}. The log doesn't give the greatest."
    return fields | {"cause": Cause.UNVERIFIED, "why": why}


_PLAIN = [
    Phrase("assert {left:operand} {sign:sign} {right:operand}", "explains", _sides),
    Phrase("assert ({left:operand} {sign:sign} {right:operand}", "explains", _sides),
    Phrase("Error: {left:operand} not {sign:sign} {right:operand}", "opens", _unittest),
]

_FLASH_LINEAR_ATTENTION = [
    # Passing checks print the same line, so only an exception's counts.
    Phrase("Error: {_:label}diff: {max_abs} ratio: {score}", "opens", metric="RMS error ratio"),
]

_LOWER_BOUNDS = [
    *(
        Phrase(f"AssertionError: {{_:label}}{word}{{_:gap}}{{score:operand}}", "opens", _score, metric=metric)
        for word, metric in (("sqnr", "SQNR"), ("SQNR", "SQNR"), ("osine sim", "cosine"), ("cos_sim", "cosine"))
    ),
    Phrase("AssertionError: {score:operand} is too low", "opens", _score, metric="value"),
]

_TRANSFORMERS = [
    Phrase("mean relative difference{_:label}: {mean}, torch atol = {atol}, torch rtol = {rtol}", "opens", _mean),
    Phrase("mean relative difference{_:label}: {mean}, torch atol = {atol},", "opens", _mean),
    refusal("mean relative difference{_:label}…", Cause.UNVERIFIED, "The log gives only a mean difference."),
    Phrase("Single row outputs are not equal in {_:text}. Difference={max_abs}", "opens"),
]

PHRASES = [*_PLAIN, *_FLASH_LINEAR_ATTENTION, *_LOWER_BOUNDS, *_TRANSFORMERS]


def bound_fields(fields: Fields) -> Fields:
    """Returns the numbers and the cause of a message that is a bound, and no fields for any other message.

    The assert's own operands win over its text, which may misquote them.
    """
    metric = fields.get("metric")
    if not metric and ("sides" not in fields or fields.keys() & {"max_abs", "rmse", "cause"}):
        return {}
    value, limit = fields.get("sides") or (fields["score"], None)
    upper = fields.get("upper", "max_abs" in fields)
    is_error = upper and limit is not None and "max_abs" not in fields and not (value < 0 or limit < 0)
    numbers = {"max_abs": value, "atol": limit} if is_error else {}
    if not math.isfinite(value):
        return numbers | {"cause": Cause.NONFINITE, "why": "Actual or expected is NaN or infinite."}
    if not metric and isinstance(value, int) and isinstance(limit, int):
        return numbers | {"cause": Cause.EXACT, "why": f"The operands are integers: {value} and {limit}."}
    sentence = f"The {metric or 'value'} is {value:.4g}"
    sentence += "." if limit is None else f", and must be {'below' if upper else 'above'} {limit:.4g}."
    if fields.get("of_baseline") and is_error and limit and value > _FAR * limit:
        return numbers | {"cause": Cause.EXCESS, "why": f"{sentence} That is far beyond the baseline's error."}
    if not upper and metric in ("SQNR", "cosine") and value <= 0:
        return {"cause": Cause.EXCESS, "why": f"{sentence} The error is as large as the values."}
    return numbers | {"cause": Cause.UNVERIFIED, "why": f"{sentence} {_BY_HAND}"}
