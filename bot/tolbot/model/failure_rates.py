"""How often a check fails, over the inputs of `--seeds`."""

from msgspec import Struct

from tolbot.model.stats import Count


class FailureRate(Struct, frozen=True):
    failed: Count
    tried: Count
