"""The messages of GoogleTest's `EXPECT_NEAR` and of its exact comparisons."""

import re

from tolbot.model.causes import Cause
from tolbot.triage.logs.phrases import Fields, Phrase, from_value_pair, refusal

_OPERANDS = "{_:text} evaluates to {actual}, {_:text} evaluates to {expected}"


def _near(fields: Fields) -> Fields:
    """Reads the tolerance from its literal, so that it is known even where the lines below were cut off."""
    literal = re.fullmatch(r"(\d{0,40}\.?\d{1,40}\.?(?:[eE][+-]?\d{1,3})?)[fFL]?", fields["limit"].strip())
    return {"max_abs": fields["max_abs"], "rtol": 0, **({"atol": float(literal[1])} if literal else {})}


PHRASES = [
    Phrase(
        f"The difference between {{_:text}} is {{max_abs}}, which exceeds {{_:text}}, where {_OPERANDS}, "
        "and {_:text} evaluates to {atol}",
        "opens",
        from_value_pair,
        rtol=0,
    ),
    Phrase(
        f"The difference between {{_:text}} is {{max_abs}}, where {_OPERANDS}. "
        "The abs_error parameter {_:text} evaluates to {atol} which",
        "opens",
        from_value_pair,
        rtol=0,
    ),
    Phrase("The difference between {_:text} is {max_abs}, which exceeds {limit:text}, where", "opens", _near),
    Phrase("The difference between {_:text} is {max_abs}, which exceeds", "opens"),
    refusal("Expected equality of these values", Cause.EXACT, "The comparison has no tolerance to change."),
]
