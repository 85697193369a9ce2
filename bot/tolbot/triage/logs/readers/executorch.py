"""The messages of ExecuTorch's `Tester`, which prints statistics of both whole tensors."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Phrase, refusal

_DIFFERENCE = "Difference: max: {_}, abs: {max_abs}"
_BOOLEANS = "Two boolean tensors differ."

PHRASES = [
    Phrase("does not match reference output.", "opens"),
    Phrase("Given atol: {atol}, rtol: {rtol}."),
    Phrase(f"dtype: torch.{{dtype:gap}} {_DIFFERENCE}"),
    Phrase(_DIFFERENCE),
    Phrase(", mean abs error: {mean_abs}.", "adds"),
    Phrase("Max: {_}, {high} Min: {_}, {low}", "adds", lambda fields: {"peak": max(map(abs, fields.values()))}),
    refusal("does not match reference output shape", Cause.EXACT, "Actual and expected differ in shape."),
    refusal("(bool tensor) does not match reference output", Cause.EXACT, _BOOLEANS),
    Phrase("Mismatched count: {mismatched} / {total}", cause=Cause.EXACT, why=_BOOLEANS),
    Phrase("Mismatch count: {mismatched} / {total}", cause=Cause.EXACT, why=_BOOLEANS),
]
