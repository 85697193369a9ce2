"""A summary of the stored values that a check compares with: small, but enough to tell whether they moved."""

from typing import Annotated

from msgspec import Meta, Struct

from tolbot.model.entries import Amount
from tolbot.model.stats import Count

SAMPLE_SIZE = 32
# A prime, so that a column of a tensor is seldom all in one sum.
SUMS = 31


class StoredValues(Struct, frozen=True, omit_defaults=True):
    """The values of a check's stored operand, flat and over all calls of a loop."""

    count: Count
    digest: str
    # Evenly spread values, which are all of them if they fit.
    sample: Annotated[list[float], Meta(min_length=1, max_length=SAMPLE_SIZE)]
    # The greatest finite magnitude.
    largest: Amount
    # If the sample leaves values out: value `i` goes into sum `i % SUMS`, with a fixed random sign.
    sums: Annotated[list[float], Meta(max_length=SUMS)] = []
    # The power of the difference that the tolerance limits: 2 for a bound on a squared error.
    power: Annotated[float, Meta(ge=0.1, le=16)] = 1.0
