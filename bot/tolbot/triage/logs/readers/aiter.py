"""The messages of aiter's `checkAllclose`. It logs a mismatch and returns, so the test may well pass."""

import math
import re

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, numbers_in

_COUNT = "{_}% ({mismatched} of {total}) elements"
_CATASTROPHIC: Fields = {"cause": Cause.EXCESS, "why": "aiter calls the error catastrophic."}
_WARNING: Fields = {"cause": Cause.UNVERIFIED, "why": "aiter only warns, since few elements differ."}
_SIGNED: Fields = {"cause": Cause.UNVERIFIED, "why": "This version of aiter may leave out negative differences."}
_OUTCOMES = {"failed": {}, "catastrophic": _CATASTROPHIC, "warning": _WARNING, "waring": _WARNING}


def _expected(fields: Fields) -> Fields:
    """Reads the dtype and the largest magnitude from the first few mismatched expected values, which aiter prints."""
    values, _, rest = fields["printed"].partition("]")
    dtype = re.search(r"dtype=torch\.(\w+)", rest)
    largest = max((abs(number) for number in numbers_in(values) if math.isfinite(number)), default=None)
    return {"largest": largest, "dtype": dtype and dtype[1]}


PHRASES = [
    *(
        Phrase(f"[checkAllclose {limits}{outcome}!]", "opens", None, **ruling)
        for limits in ("atol={atol} rtol={rtol} ", "")
        for outcome, ruling in _OUTCOMES.items()
    ),
    Phrase("b : torch.Size({_:index}) tensor({printed:text}) delta:", "adds", _expected),
    Phrase(f"-->max abs delta:{{max_abs}}, delta details: {_COUNT}"),
    Phrase(f"-->max delta:{{max_abs}}, delta details: {_COUNT}", "part", None, **_SIGNED),
    Phrase(f"catastrophic error: max abs delta {{rounded_abs}}, {_COUNT}", "part", None, **_CATASTROPHIC),
]
