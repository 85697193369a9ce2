"""Works out, inside a replay, the least tolerance that each check needs."""

import math

from tolbot.capture.recorder import values_of
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.numerics.thresholds import MARGIN, MIXED_RTOLS, WORTH_MIXING
from tolbot.tensors.chunks import pieces
from tolbot.tensors.dtypes import wide
from tolbot.tensors.internals.modes import unobserved


class RequiredTolerances:
    def __init__(self) -> None:
        self.found: dict[CheckKey, RequiredTolerance] = {}

    def __call__(self, outcome: Outcome) -> None:
        if outcome.comparison.mismatch or not outcome.comparison.inexact:
            return
        tolerance = outcome.resolution.tolerance
        atol = rtol = largest = 0.0
        mixed = [0.0] * len(MIXED_RTOLS)
        with unobserved():
            operands = values_of(outcome.comparison)
            for _, parts in pieces(*operands) if operands else ():
                actual, expected = (part.cpu().to(wide(part.dtype)) for part in parts)
                error = (actual - expected).abs().nan_to_num_(0.0, 0.0, 0.0).mul_(MARGIN)
                size = expected.abs().nan_to_num_(0.0, 0.0, 0.0)
                own, most = float((error - tolerance.rtol * size).amax()), float(size.amax())
                # An error that is small even beside the largest values needs no mixed tolerance.
                others = (float((error - r * size).amax()) if own > WORTH_MIXING * most else own for r in MIXED_RTOLS)
                atol, mixed = max(atol, own), list(map(max, mixed, others))
                rtol = max(rtol, float(((error - tolerance.atol) / size).nan_to_num_(0.0, math.inf, 0.0).amax()))
                largest = max(largest, most)
        min_peak = largest if largest * (1 - tolerance.rtol) > tolerance.atol else math.inf
        rtol = math.inf if outcome.comparison.bound else rtol  # An edit changes a bound's `atol` alone.
        self.add(
            outcome.key,
            RequiredTolerance(
                atol, rtol, () if outcome.comparison.bound or outcome.comparison.ratio else tuple(mixed), min_peak
            ),
        )

    def add(self, key: CheckKey, demand: RequiredTolerance) -> None:
        before = self.found.get(key, demand)
        self.found[key] = RequiredTolerance(
            max(demand.plain, before.plain),
            max(demand.relative, before.relative),
            tuple(map(max, demand.mixed, before.mixed)),
            min(demand.min_peak, before.min_peak),
        )
