"""The messages of TransformerEngine's comparators: in its PyTorch tests, its distributed scripts and its C++ tests."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, from_value_pair, refusal

_WORST = "with {actual} vs {expected}"
_NO_GREATEST: Fields = {"cause": Cause.UNVERIFIED, "why": "The log doesn't give the greatest absolute difference."}


def _worst(fields: Fields) -> Fields:
    """Reads the worst element, and undoes the `unverified` cause that the heading above it set."""
    return from_value_pair(fields) | {"cause": None, "why": None}


_PYTHON = [
    Phrase("NUMERICAL CHECK FAILED", "opens", None, **_NO_GREATEST),
    Phrase("Outputs not close enough.", "opens"),
    Phrase("Outputs not close enough in tensor", "opens"),
    *(
        Phrase(f"{place} {_WORST} {errors}", derive=_worst)
        for place, errors in (
            ("Location of the maximum difference: {_}", "(diff {max_abs})"),
            ("Maximum difference at location {_:index}", "(diff {max_abs})"),
            ("not close enough at index {_}", "(diff {max_abs})"),
            ("not close enough at index {_}", "(abs error = {max_abs} |"),
            (
                "not close enough at index {_}",
                "| rel. error = {max_rel} (tol = {rtol}) | abs. error = {max_abs} (tol = {atol})",
            ),
        )
    ),
    Phrase(
        ": {mismatched}/{total} elements ({_}%) exceed tolerances (rtol={rtol}, atol={atol}). "
        "Max abs error: {max_abs}, max rel error: {max_rel}",
        cause=None,
        why=None,
    ),
    refusal("is a zero-tensor but does not match", Cause.EXCESS, "The result is all zeros.", "part"),
    refusal("Incorrect number of gradients", Cause.EXACT, "The number of gradients differs.", "adds"),
    refusal("Error: Unequal number of outputs", Cause.EXACT, "The number of outputs differs."),
    refusal("Error: Output mismatches in:", Cause.EXACT, "The comparison is exact."),
]

_CPP = [
    Phrase("{mismatched} mismatche(s) which is more than", "opens", None, **_NO_GREATEST),
    Phrase("{mismatched} mismatch(es) in tensor", "opens", None, **_NO_GREATEST),
    Phrase("ismatch at place ", "part", None, **_NO_GREATEST),
]

PHRASES = [*_PYTHON, *_CPP]
