"""The messages of `pytest.approx`, unittest's `assertAlmostEqual`, and `assert allclose(...)` as pytest explains it."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, from_value_pair, power_of_ten, refusal

_LAYOUT = "Actual and expected differ in shape, length or keys."


def _row(fields: Fields) -> Fields:
    """Reads one row of the table that `pytest.approx` prints."""
    return {"elements": [(fields["actual"], fields["expected"])], "limits": [fields["atol"]]}


def _places(fields: Fields) -> Fields:
    """Converts `assertAlmostEqual`'s `places` to an atol."""
    return from_value_pair(fields) | {"atol": power_of_ten(-fields["places"], 0.5), "rtol": 0}


_APPROX = [
    Phrase("assert {actual} == {expected} ± {atol}", "opens", from_value_pair, rtol=0),
    Phrase("assert {expected} ± {atol} == {actual}", "opens", from_value_pair, rtol=0),
    Phrase("Obtained: {actual} Expected: {expected} ± {atol}", derive=from_value_pair, rtol=0),
    Phrase("Obtained: tensor({actual}{_:text}) Expected: {expected} ± {atol}", derive=from_value_pair, rtol=0),
    Phrase("Obtained: {actual} Expected: inf", cause=Cause.NONFINITE, why="The expected value is infinite."),
    Phrase("Expected: nan ± ", cause=Cause.NONFINITE, why="The expected value is NaN."),
    Phrase("comparison failed. Mismatched elements: {mismatched} / {total}:", "opens"),
    Phrase("| {actual} | {expected} ± {atol}", "adds", _row),
    refusal("Impossible to compare {_:text} with different", Cause.EXACT, _LAYOUT),
    refusal("Mappings has different keys", Cause.EXACT, _LAYOUT),
]

_UNITTEST = [
    Phrase(f"Error: {operands} within {limit}{difference}", "opens", derive, rtol=0)
    for operands in (
        "{actual} != {expected}",
        "{_:word}({actual}{_:text}) != {expected}",
        "{actual} != {_:word}({expected}{_:text})",
        "{_:word}({actual}{_:text}) != {_:word}({expected}{_:text})",
    )
    for limit, derive in (("{places} places", _places), ("{atol} delta", from_value_pair))
    for difference in (" ({max_abs} difference)", "")
]

_ALLCLOSE = [
    Phrase("where False = <built-in method allclose", "opens", call=True),
    Phrase("where False = <function allclose", "opens", call=True),
    Phrase("where False = <built-in function isclose", "opens", call=True),
    Phrase(", atol={call_atol}", "adds"),
    Phrase(", rtol={call_rtol}", "adds"),
    refusal("where False = <built-in method equal", Cause.EXACT, "The comparison is exact."),
    refusal("where False = <function array_equal", Cause.EXACT, "The comparison is exact."),
]

PHRASES = [*_APPROX, *_UNITTEST, *_ALLCLOSE]
