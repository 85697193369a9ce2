"""Computes, during a replay, the smallest tolerance that each check requires."""

import math

from tolbot.capture.recorder import operand_tensors
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.numerics.thresholds import MARGIN, MIXED_RTOL_MIN_ERROR_SHARE, MIXED_RTOLS
from tolbot.tensors.chunks import iter_chunks
from tolbot.tensors.dtypes import widest_dtype
from tolbot.tensors.internals.modes import unobserved


class RequiredTolerances:
    """A listener that keeps, for each check, the largest tolerance that any of its calls requires."""

    def __init__(self) -> None:
        self.by_check: dict[CheckKey, RequiredTolerance] = {}

    def __call__(self, outcome: Outcome) -> None:
        if outcome.comparison.mismatch or not outcome.comparison.inexact:
            return
        tolerance = outcome.resolution.tolerance
        atol = rtol = largest = 0.0
        mixed = [0.0] * len(MIXED_RTOLS)
        with unobserved():
            operands = operand_tensors(outcome.comparison)
            for _, chunks in iter_chunks(*operands) if operands else ():
                actual, expected = (chunk.cpu().to(widest_dtype(chunk.dtype)) for chunk in chunks)
                error = (actual - expected).abs().nan_to_num_(0.0, 0.0, 0.0).mul_(MARGIN)
                size = expected.abs().nan_to_num_(0.0, 0.0, 0.0)
                chunk_atol, peak = float((error - tolerance.rtol * size).amax()), float(size.amax())
                # An error that is small even relative to the largest values needs no mixed tolerance.
                chunk_mixed = (
                    float((error - r * size).amax()) if chunk_atol > MIXED_RTOL_MIN_ERROR_SHARE * peak else chunk_atol
                    for r in MIXED_RTOLS
                )
                atol, mixed = max(atol, chunk_atol), list(map(max, mixed, chunk_mixed))
                rtol = max(rtol, float(((error - tolerance.atol) / size).nan_to_num_(0.0, math.inf, 0.0).amax()))
                largest = max(largest, peak)
        min_peak = largest if largest * (1 - tolerance.rtol) > tolerance.atol else math.inf
        rtol = math.inf if outcome.comparison.bound else rtol  # An edit changes only a bound's `atol`.
        self.add(
            outcome.key,
            RequiredTolerance(
                atol, rtol, () if outcome.comparison.bound or outcome.comparison.ratio else tuple(mixed), min_peak
            ),
        )

    def add(self, key: CheckKey, required: RequiredTolerance) -> None:
        """Merges one more requirement into those of the check."""
        before = self.by_check.get(key, required)
        self.by_check[key] = RequiredTolerance(
            max(required.primary, before.primary),
            max(required.relative, before.relative),
            tuple(map(max, required.mixed_atols, before.mixed_atols)),
            min(required.min_peak, before.min_peak),
        )
