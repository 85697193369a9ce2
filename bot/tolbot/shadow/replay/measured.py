"""Finds the two tensors behind a bound, and how far it is missed."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from tolbot.capture.hooks.deciding import is_numeric
from tolbot.capture.recorder import values_of
from tolbot.capture.sites.measures import Measure
from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import Outcome
from tolbot.model.entries import Tolerance
from tolbot.model.tolerances import Resolution
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS
from tolbot.shadow.replay import differences
from tolbot.shadow.tape.ops import Op
from tolbot.shadow.tape.recording import Recording
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import quotient
from tolbot.tensors.statistics import measure as statistics_of

# A library's metric may show this many times the operands' greatest difference. Beyond that it is in doubt itself.
_BORNE_OUT = 4


def overshoot(outcome: Outcome) -> float | None:
    """How many times its limit the error is, for a check that sets no limit on each element."""
    comparison, tolerance = outcome.comparison, outcome.resolution.tolerance
    if comparison.ratio:
        times = quotient(comparison.ratio.needed, tolerance.multiplier or 0.0)
    else:
        with unobserved():
            values = values_of(comparison) if comparison.bound else None
            if not values:
                return None
            times = quotient(float(values[0].max()), tolerance.atol)
    # A cosine falls with the square of the difference.
    return times**0.5 if comparison.bound and comparison.bound.scale in (COSINE, ANGLE) else times


def unfold(outcome: Outcome, recording: Recording, origins: Origins) -> tuple[Outcome, Iterable[tuple[Op, Outcome]]]:
    """For a bound, the outcome as one of two tensors, and the other differences that it may cover."""
    unfolded = differences.unfold(outcome, recording, origins)
    by_source = _by_source(outcome, recording, origins) if unfolded is outcome else None
    return by_source or (unfolded, differences.rivals(unfolded, recording, origins))


def _by_source(
    outcome: Outcome, recording: Recording, origins: Origins
) -> tuple[Outcome, list[tuple[Op, Outcome]]] | None:
    """Where the record doesn't lead back from the figure: a floor, or one that Python or numpy worked out."""
    bound, frame = outcome.comparison.bound, outcome.comparison.frame
    if not bound or not bound.measure or not frame or recording.trouble:
        return None
    rivals: list[tuple[Op, Outcome]] = []
    if operands := _values(bound.measure, frame):
        comparison = replace(outcome.comparison, actual=operands[0], expected=operands[1])
        unfolded = replace(outcome, site=replace(outcome.site, sides=outcome.site.operands), comparison=comparison)
    elif rivals := [
        (op, differences.of_operands(outcome, op, recording)) for op in _subtractions(bound.measure, recording)
    ]:
        unfolded = rivals.pop()[1]
    else:
        return None
    with unobserved():
        values = values_of(unfolded.comparison)
        stats = statistics_of(*values) if values else None
        worst = float(torch.as_tensor(outcome.comparison.actual).max())
    if stats is None or not stats.max_abs:
        return None
    metric, scale = bound.measure.metric, bound.scale
    if metric is not None and not origins.is_test_file(metric) and scale in (DECIBELS, COSINE, ANGLE):
        assert scale and scale.relative
        if scale.relative(worst) * stats.expected_rms > _BORNE_OUT * stats.max_abs:
            return None
    # The rules ask which elements fail, so they need the limit in the operands' own unit.
    if scale and not outcome.comparison.ratio:
        unfolded.resolution = Resolution(Tolerance(stats.rmse / max(overshoot(outcome) or 1.0, 1.0)))
    return unfolded, rivals


def _values(measure: Measure, frame: FrameType) -> list[Any] | None:
    """Works the sides out again under the record, which then knows where they come from."""
    if not measure.steady:
        return None
    variables = frame.f_globals | frame.f_locals
    try:
        values = [
            eval(compile(ast.Expression(side), frame.f_code.co_filename, "eval"), variables) for side in measure.sides
        ]
    except NameError:  # A comprehension's variable is gone.
        return None
    return values if all(map(is_numeric, values)) else None


def _subtractions(measure: Measure, recording: Recording) -> Iterator[Op]:
    file, lines = measure.subtraction or ("", range(0))
    for op in recording.storages.ops:
        here = op.code and op.code.co_filename == file and op.line in lines
        if here and op.name in ("sub", "dist", "mse_loss") and len(op.inputs) == 2 and not op.written:
            yield op
