"""The messages of ONNX Runtime's model tests. `tol` is the whole allowance at one element, so it is read as `atol`."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, refusal

# These follow GoogleTest's "Expected equality", which is about a status code, and so undo its `exact` cause.
_INEXACT = {"cause": None, "why": None, "rtol": 0}
_WORST = "expected {value} ({_:word}), got {_:label}, diff: {max_abs}, tol={atol}"


def _worst(fields: Fields) -> Fields:
    return fields | _INEXACT


def _row(fields: Fields) -> Fields:
    return {"rows": [(fields["max_abs"], fields["value"], fields["atol"])], **_INEXACT}


PHRASES = [
    Phrase(f"{_WORST} idx={{_}} {{mismatched}} of {{total}} differ", derive=_worst),
    Phrase(f"{_WORST}. {{mismatched}} of {{total}} differ", derive=_worst),
    Phrase(f"{_WORST} idx=", derive=_worst),
    Phrase(_WORST, derive=_worst),
    # 16-bit outputs list each element that differs.
    Phrase("expected {value}, got {_:gap}, diff: {max_abs}, tol={atol}", derive=_row),
    refusal("shape mismatch, expect {{", Cause.EXACT, "Actual and expected differ in shape.", "adds"),
]
