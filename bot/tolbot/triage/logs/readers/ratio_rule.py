"""The messages of tolbot's own `assert_accurate` and `check_model`."""

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, refusal


def _unverified(fields: Fields) -> Fields:
    return fields | {"cause": Cause.UNVERIFIED, "why": f"It needs multiplier {fields['needed']:g}."}


PHRASES = [
    Phrase(
        "needs multiplier {needed}, and {multiplier} is allowed. Against float64, the RMS error is {rmse} "
        "(reference {ref_rmse}) and the greatest {max_abs} (",
        "opens",
        _unverified,
    ),
    refusal("it or the float64 result is NaN or infinite", Cause.NONFINITE, "Actual or expected is NaN or infinite."),
]
