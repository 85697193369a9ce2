"""How often a check fails, over the inputs of `--seeds`."""

from msgspec import Struct

from tolbot.model.stats import Count

MAX_SEEDS = 10_000


class FailureRate(Struct, frozen=True):
    failed: Count
    tried: Count
