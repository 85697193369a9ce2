"""The messages of `numpy.testing` 1.x and 2.x, which JAX, chex and TensorFlow print through too."""

import math
import re

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, numbers_in, power_of_ten, refusal


def _decimals(fields: Fields) -> Fields:
    return {"atol": power_of_ten(-fields["decimals"], 1.5), "rtol": 0}


def _significant(fields: Fields) -> Fields:
    return {"atol": 0, "rtol": power_of_ten(1 - fields["digits"], 1)}


def _operand(side: str, template: str) -> Phrase:
    """Returns the phrase for a printed array. Its values go into the field `side`, if all of them were printed."""

    def derive(fields: Fields) -> Fields:
        values, _, rest = fields["text"].partition("dtype=")
        values = re.split(r"shape=", values)[0]
        dtype = re.match(r"\w+", rest)
        finite = [abs(number) for number in numbers_in(values) if math.isfinite(number)]
        whole = "..." not in values and values.count("[") == values.count("]")
        return {
            side: numbers_in(values) if whole else None,
            **({"largest": max(finite)} if finite and side == "expected_values" else {}),
            **({"dtype": dtype[0]} if dtype and side == "actual_values" else {}),
        }

    return Phrase(template, "adds", derive)


def _greatest(fields: Fields) -> Fields:
    """Notes integer operands. numpy prints a float with its point, so a bare integer means integer arrays."""
    integers = isinstance(fields["max_abs"], int)
    return fields | ({"integers": True} if integers else {})


PHRASES = [
    Phrase("Not equal to tolerance rtol={rtol}, atol={atol}", "opens"),
    Phrase("Arrays are not almost equal to {decimals} decimals", "opens", _decimals),
    Phrase("Items are not equal to {digits} significant digits", "opens", _significant),
    refusal("Arrays are not equal", Cause.EXACT, "The comparison is exact."),
    refusal("Items are not equal:", Cause.EXACT, "The comparison is exact."),
    refusal("are not equal to {ulps} ULP", Cause.UNVERIFIED, "The limit is {ulps} ULP, which no entry can state."),
    refusal(
        "not almost equal up to {ulps} ULP", Cause.UNVERIFIED, "The limit is {ulps} ULP, which no entry can state."
    ),
    refusal("nan location mismatch", Cause.NONFINITE, "Actual and expected have NaN in different places.", "part"),
    refusal("inf location mismatch", Cause.NONFINITE, "Actual and expected are infinite in different places.", "part"),
    refusal("inf values mismatch", Cause.NONFINITE, "Actual and expected have different infinities.", "part"),
    refusal("(shapes {_:text} mismatch)", Cause.EXACT, "Actual and expected differ in shape.", "adds"),
    refusal("(dtypes {_:text} mismatch)", Cause.EXACT, "Actual and expected differ in dtype.", "adds"),
    Phrase("(mismatch {percent}%)", "adds"),
    Phrase("Mismatch: {percent}%", "adds"),
    Phrase("Max absolute difference: {max_abs}", derive=_greatest),
    Phrase("Max relative difference: {max_rel}"),
    Phrase("Max absolute difference among violations: {max_abs}", derive=_greatest),
    Phrase("Max relative difference among violations: {max_rel}"),
    _operand("actual_values", "x: array({text:text}"),
    _operand("expected_values", "y: array({text:text}"),
    _operand("actual_values", "ACTUAL: {text:text}"),
    _operand("expected_values", "DESIRED: {text:text}"),
]
