"""Solves an inequality such as `BASELINE - accuracy <= MARGIN` for its score, without running any test code."""

import ast
import math
import operator
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from tolbot.capture.bound_values import static_value
from tolbot.capture.sites.score_limits import ScoreLimit, Step, parts_of, terms_of
from tolbot.capture.sites.syntax import parent

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
_INVERSE: dict[type, type] = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
# Undoing arithmetic leaves errors in the last digits.
_DIGITS = 13


class Solved(NamedTuple):
    """An inequality with the score alone on one side."""

    score: ast.expr
    value: float
    limit: float
    is_a_floor: bool
    # The constant to edit, its value, and how far the limit moves outward if it grows by 1. That is 0 if unknown.
    term: ast.expr
    term_value: float
    slope: float


def solve(parsed: ScoreLimit, measured: float, limit: float, frame: FrameType) -> Solved:
    """Moves the baselines, margins and factors on the measured side over to the limit.

    An integer stays, as in `correct / 200`. So does a constant far above what it is applied to, as in `0.9 + noise`.
    """
    steps: list[Step] = []

    def undone(value: float, raised: ast.expr | None = None) -> float:
        for step in steps:
            other = evaluated(step.constant, frame, raised)
            value = other - value if step.negates else _ARITHMETIC[_INVERSE[step.operator]](value, other or math.nan)
        return float(f"{value:.{_DIGITS}g}") if steps else value

    for step in parsed.steps:
        constant = evaluated(step.constant, frame)
        if not (0 < constant < math.inf and any(is_a_float(static_value(t, frame)) for t in terms_of(step.constant))):
            break
        steps.append(step)
        if undone(limit) < constant / 2:
            steps.pop()
            break
    is_a_floor = (parsed.flipped != parsed.negated) != bool(sum(step.negates for step in steps) % 2)
    # The margin is the smaller constant, as in `accuracy + MARGIN > BASELINE`, or else the limit's last term.
    added = (step.constant for step in steps if step.operator in (ast.Add, ast.Sub))
    part = next((constant for constant in added if evaluated(constant, frame) < abs(limit)), parsed.limit)
    term = [*terms_of(part)][-1]
    growth = 1.0 if term is parsed.limit else evaluated(parsed.limit, frame, term) - evaluated(parsed.limit, frame)
    slope = (undone(limit + (growth if part is parsed.limit else 0.0), term) - undone(limit)) * (
        -1 if is_a_floor else 1
    )
    divides = any(isinstance(getattr(parent(node), "op", None), ast.Div) for node in (term, parent(term)) if node)
    return Solved(
        score=steps[-1].inner if steps else parsed.measured,
        value=undone(measured),
        limit=undone(limit),
        is_a_floor=is_a_floor,
        term=term,
        term_value=limit if term is parsed.limit else evaluated(term, frame),
        slope=slope if math.isfinite(slope) and not divides else 0.0,
    )


def evaluated(node: ast.expr, frame: FrameType, raised: ast.expr | None = None) -> float:
    """Returns the value of arithmetic on variables, with 1 added to the term `raised`, or NaN if it is unknown."""
    parts = parts_of(node) if raised or not isinstance(node, ast.Name) else []
    if not parts:
        value = static_value(node, frame)
        return float(value) + (node is raised) if is_a_number(value) else math.nan
    values = [evaluated(part, frame, raised) for part in parts]
    if isinstance(node, ast.Name):
        return values[0]
    with suppress(ZeroDivisionError, KeyError):
        return float(_ARITHMETIC[type(getattr(node, "op", None))](*values))
    return math.nan


def is_a_float(value: Any) -> bool:
    """Returns whether the value is a float of Python's, or a floating-point scalar of numpy's."""
    is_of_numpy = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return isinstance(value, float) or (is_of_numpy and value.dtype.kind == "f")


def is_a_number(value: Any) -> bool:
    return is_a_float(value) or (type(value) is int and abs(value) < 2**53)
