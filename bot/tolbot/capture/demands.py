"""Works out, inside a replay, the least tolerance that each check needs."""

import math

from tolbot.capture.recorder import values_of
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.numerics.sizing import MARGIN
from tolbot.protocol.replays import Demand
from tolbot.tensors.chunks import pieces
from tolbot.tensors.dtypes import wide
from tolbot.tensors.internals.modes import unobserved


class Demands:
    def __init__(self) -> None:
        self.found: dict[CheckKey, Demand] = {}

    def __call__(self, outcome: Outcome) -> None:
        if outcome.comparison.mismatch or not outcome.comparison.inexact:
            return
        tolerance = outcome.resolution.tolerance
        atol = rtol = largest = 0.0
        with unobserved():
            operands = values_of(outcome.comparison)
            for _, parts in pieces(*operands) if operands else ():
                actual, expected = (part.cpu().to(wide(part.dtype)) for part in parts)
                error = (actual - expected).abs().nan_to_num_(0.0, 0.0, 0.0).mul_(MARGIN)
                size = expected.abs().nan_to_num_(0.0, 0.0, 0.0)
                atol = max(atol, float((error - tolerance.rtol * size).amax()))
                rtol = max(rtol, float(((error - tolerance.atol) / size).nan_to_num_(0.0, math.inf, 0.0).amax()))
                largest = max(largest, float(size.amax()))
        faintest = largest if largest * (1 - tolerance.rtol) > tolerance.atol else math.inf
        self.add(outcome.key, Demand(atol, rtol, faintest))

    def add(self, key: CheckKey, demand: Demand) -> None:
        before = self.found.get(key, demand)
        self.found[key] = Demand(
            max(demand.atol, before.atol), max(demand.rtol, before.rtol), min(demand.faintest, before.faintest)
        )
