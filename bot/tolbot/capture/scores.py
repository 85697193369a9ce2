"""Recognises scores: plain numbers, such as an accuracy, that a test holds against a constant limit."""

import ast
import math
import operator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from msgspec.structs import replace

from tolbot.capture.bound_values import Sides, static_value
from tolbot.capture.comparison import Comparison
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.differences import context_of
from tolbot.capture.sites.literals import follow_to_literals, span_of
from tolbot.capture.sites.locate import Claim, Site
from tolbot.capture.sites.score_limits import (
    ScoreLimit,
    is_a_resource,
    is_configured,
    parts_of,
    plainness,
    score_limit_at,
    terms_of,
)
from tolbot.capture.sites.stored_operands import context_along, operands_of
from tolbot.capture.sites.syntax import callee, definition_of, enclosing_function, nodes_of, parent
from tolbot.capture.stored_values import frames_of, stored_operand
from tolbot.capture.torch_use import uses_torch, was_a_float32
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.scores import Score
from tolbot.model.spans import SourceSpan
from tolbot.model.stats import json_float

# A tolerance below this share of its baseline, or a limit on an error below the second number, is meant for rounding.
_LEAST_TOLERANCE, _LEAST_ERROR_LIMIT = 1e-4, 1e-2
# A limit this near 0 or 1 stands for that number, with room for rounding.
_ROUNDING_ROOM = 1.001e-3
# A limit that the source doesn't show to be stored has at most this many digits. One with more was measured.
_TYPED_DIGITS = 5
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
_limits: dict[object, ScoreLimit | None] = {}


def comparison_of(
    frame: FrameType, node: ast.AST | None, sides: Sides, code_kinds: CodeKinds, link: int = 0
) -> Comparison | None:
    """Returns the comparison for an inequality that is no bound, or None unless it holds a score."""
    if not (node and any(map(_is_a_float, sides)) and all(map(_is_a_number, sides))):
        return None
    # A helper's limit may be a constant for one caller only.
    key = node, link, frame.f_back and (frame.f_back.f_code, frame.f_back.f_lasti)
    if key not in _limits:
        _limits[key] = None
        with suppress(Exception):  # Source that can't be followed must not fail the test.
            _limits[key] = score_limit_at(node, link, context_of(frame), code_kinds)
    if (parsed := _limits[key]) is None:
        return None
    measured, limit = sides[::-1] if parsed.flipped else sides
    offset = parsed.offset[1] * _evaluated(parsed.offset[0], frame) if parsed.offset else 0.0
    value, limit = float(measured) - offset, float(limit) - offset
    terms = (_evaluated(term, frame) for term in terms_of(parsed.limit))
    if not (_is_a_float(measured) and _is_a_limit(limit) and (parsed.is_stored or all(map(_looks_typed, terms)))):
        return None
    is_a_floor = parsed.flipped != parsed.negated
    # The last term is the margin, as in `BASELINE - 0.02`.
    term = [*terms_of(parsed.offset[0] if parsed.offset else parsed.limit)][-1]
    part, sign = (parsed.offset[0], -parsed.offset[1]) if parsed.offset else (parsed.limit, 1)
    slope = sign * _slope(part, term, frame) * (-1 if is_a_floor else 1)
    score = Score(
        name=text_of(parsed.measured),
        value=json_float(value),
        side="at-least" if is_a_floor else "at-most",
        limit=limit,
        slope=slope if math.isfinite(slope) else 0.0,
    )
    comparison = Comparison("score", value, limit, Tolerance(), governed=False, sides=(score.name, f"{limit:g}"))
    comparison.claim = Claim(node, parsed.measured, parsed.flipped, parsed.negated, None, is_tally=False)
    comparison.score = score, (term, limit if term is parsed.limit else _evaluated(term, frame))
    return comparison


def score_of(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score that one call of a check holds, if it holds one. Call it while the comparison is running."""
    comparison = outcome.comparison
    if comparison.score:
        score, term = comparison.score
        number = _literal_behind(*term, outcome.site) if score.slope else None
        check.numbers = {"atol": number} if number else {}
        return replace(score, number=number)
    if (
        comparison.ratio
        or comparison.mismatch
        or outcome.site.tally
        or (comparison.claim and comparison.claim.is_tally)
    ):
        return None
    return _around_a_baseline(outcome, check) or _of_a_metric(outcome, check)


def _of_a_metric(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score in a bound on a metric that torch didn't compute here, such as a word error rate."""
    claim, (value, limit) = outcome.comparison.claim, outcome.comparison.metric_and_limit or (0, 0)
    if not (claim and _is_a_float(value) and _is_a_number(limit)):
        return None
    is_a_floor = claim.flipped != claim.negated
    if not _is_a_limit(limit) or check.code_tolerance.atol < _LEAST_ERROR_LIMIT or _is_from_torch(outcome.site, value):
        return None
    return Score(
        name=text_of(claim.metric),
        value=json_float(float(value)),
        side="at-least" if is_a_floor else "at-most",
        limit=float(limit),
        number=check.numbers.get("atol"),
        slope=-1.0 if is_a_floor else 1.0,
    )


def _around_a_baseline(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score in `x == approx(baseline)`, `abs(x - baseline) < margin` or the like."""
    comparison, claim, code = outcome.comparison, outcome.comparison.claim, check.code_tolerance
    if not (_is_a_number(comparison.actual) and _is_a_number(comparison.expected)):
        return None
    nodes = list(claim.operands or ()) if claim else operands_of(outcome.site.node)[:: -1 if comparison.swapped else 1]
    if len(nodes) != 2 or (comparison.sides and not claim):
        return None
    nodes = [
        node.args[0] if isinstance(node, ast.Call) and callee(node) == "approx" and node.args else node
        for node in nodes
    ]
    values = [comparison.actual, comparison.expected]
    if claim and comparison.frame:
        values = [_evaluated(node, comparison.frame) for node in nodes]
        if not math.isclose(abs(values[0] - values[1]), comparison.actual):
            return None
    if code.rtol < _LEAST_TOLERANCE and code.atol <= _LEAST_TOLERANCE * min(map(abs, values)):
        return None
    if _is_from_torch(outcome.site, *values) or (side := _baseline_side(outcome.site, *nodes)) is None:
        return None
    value, baseline, measured = values[1 - side], values[side], nodes[1 - side]
    if not (_is_a_float(value) and _is_a_limit(baseline) and (stored_operand(outcome) or _looks_typed(baseline))):
        return None
    by_rtol = code.rtol * abs(baseline) > code.atol
    return Score(
        name=text_of(measured),
        value=json_float(float(value)),
        side="around",
        limit=float(baseline),
        number=check.numbers.get("rtol" if by_rtol else "atol"),
        slope=float(min(abs(baseline), abs(values[1]))) if by_rtol else 1.0,
    )


def _is_from_torch(site: Site, *values: float) -> bool:
    return any(map(was_a_float32, values)) or _uses_torch(site)


@lru_cache(maxsize=4096)
def _uses_torch(site: Site) -> bool:
    with suppress(Exception):  # An object that can't be looked at must not fail the test.
        return uses_torch(frames_of(site))
    return True


@lru_cache(maxsize=4096)
def _baseline_side(site: Site, *operands: ast.expr) -> int | None:
    """Returns which of two operands is a constant, or None if neither is, or if the other is no score."""
    with suppress(Exception):  # Source that can't be followed must not fail the test.
        frames = frames_of(site)
        definitions, own = [definition_of(frame.f_code) for frame in frames], enclosing_function(operands[0])
        context = context_along(frames[definitions.index(own) if own in definitions else 0 :])
        constants = (side for side in (0, 1) if is_configured(operands[side], context, site.code_kinds))
        side = max(constants, key=lambda side: (plainness(operands[side]), side))
        return None if is_a_resource(operands[1 - side], context) else side
    return None


def _is_a_limit(limit: float) -> bool:
    return math.isfinite(limit) and min(abs(limit), abs(limit - 1)) > _ROUNDING_ROOM


def _looks_typed(number: float) -> bool:
    return float(f"{number:.{_TYPED_DIGITS}g}") == number


def _is_a_float(value: Any) -> bool:
    """Returns whether the value is a float of Python's, or a floating-point scalar of numpy's."""
    return isinstance(value, float) or (
        type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind == "f"
    )


def _is_a_number(value: Any) -> bool:
    return _is_a_float(value) or (type(value) is int and abs(value) < 2**53)


def _evaluated(node: ast.expr, frame: FrameType, raised: ast.expr | None = None) -> float:
    """Returns the value of arithmetic on variables, with 1 added to the term `raised`. Runs no test code.

    It is NaN where that can't be done.
    """
    parts = parts_of(node) if raised or not isinstance(node, ast.Name) else []
    if not parts:
        value = static_value(node, frame)
        return float(value) + (node is raised) if _is_a_number(value) else math.nan
    values = [_evaluated(part, frame, raised) for part in parts]
    if isinstance(node, ast.Name):
        return values[0]
    with suppress(ZeroDivisionError, KeyError):
        return float(_ARITHMETIC[type(getattr(node, "op", None))](*values))
    return math.nan


def _slope(part: ast.expr, term: ast.expr, frame: FrameType) -> float:
    """Returns how much `part` grows with one of its terms. It is NaN for a divisor, whose effect is not linear."""
    if part is term:
        return 1.0
    if any(isinstance(getattr(parent(node), "op", None), ast.Div) for node in (term, parent(term)) if node):
        return math.nan
    return _evaluated(part, frame, term) - _evaluated(part, frame)


def _literal_behind(term: ast.expr, value: float, site: Site) -> SourceSpan | None:
    """Returns the one literal in test code that gives the term its value, also through an attribute of a class."""
    if not isinstance(term, ast.Attribute):
        return follow_to_literals(term, value, site.calls, site.code_kinds).number
    found = [
        span_of(node.value, file, site.code_kinds)
        for file in {file for _, _, file in site.calls}
        for node in nodes_of(file)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value == value
        if any(term.attr in (getattr(target, "id", None), getattr(target, "attr", None)) for target in node.targets)
    ]
    return found[0] if len(found) == 1 else None
