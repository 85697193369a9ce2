"""Recognises scores: plain numbers, such as an accuracy, that a test holds against a constant limit."""

import ast
import inspect
import math
import re
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from msgspec.structs import replace

from tolbot.capture.bound_values import Sides
from tolbot.capture.comparison import Comparison
from tolbot.capture.score_arithmetic import Solved, evaluated, is_a_float, is_a_number, solve
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.differences import context_of, scope_of
from tolbot.capture.sites.literals import follow_to_literals, span_of
from tolbot.capture.sites.locate import Claim, Site
from tolbot.capture.sites.score_limits import (
    ScoreLimit,
    is_a_resource,
    is_configured,
    plainness,
    score_limit_at,
    terms_of,
)
from tolbot.capture.sites.stored_operands import context_along, operands_of
from tolbot.capture.sites.syntax import ancestors, callee, definition_of, enclosing_function, nodes_in, nodes_of
from tolbot.capture.stored_values import frames_of, stored_operand
from tolbot.capture.torch_use import uses_torch, was_a_float32
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.scores import SCORE, Score
from tolbot.model.spans import SourceSpan
from tolbot.model.stats import json_float

# A tolerance below this share of its baseline, or a limit on an error below the second number, is meant for rounding.
_LEAST_TOLERANCE, _LEAST_ERROR_LIMIT = 1e-4, 1e-2
# A limit this near 0 or 1 stands for that number, with room for rounding.
_ROUNDING_ROOM = 1.001e-3
# A limit that the source doesn't show to be stored has at most this many digits. One with more was measured.
_TYPED_DIGITS = 5
# The name of a task, a metric or a model, and not a prompt or a temporary path.
_LABEL = re.compile(r"\w[\w./,@-]{0,79}")
_limits: dict[object, ScoreLimit | None] = {}


def comparison_of(
    frame: FrameType, node: ast.AST | None, sides: Sides, code_kinds: CodeKinds, link: int = 0
) -> Comparison | None:
    """Returns the comparison for an inequality that is no bound, or None unless it holds a score."""
    if not (node and any(map(is_a_float, sides)) and all(map(is_a_number, sides))):
        return None
    parsed = _parsed(frame, node, link, code_kinds)
    if parsed is None or parsed.is_an_error:
        return None
    measured, limit = sides[::-1] if parsed.flipped else sides
    if (solved := _solved(parsed, measured, limit, frame)) is None:
        return None
    names = text_of(solved.score), f"{solved.limit:g}"
    comparison = Comparison(SCORE, solved.value, solved.limit, Tolerance(), governed=False, sides=names)
    comparison.claim = Claim(node, solved.score, parsed.flipped, parsed.negated, None, is_tally=False)
    comparison.score = _score(solved), (solved.term, solved.term_value)
    return comparison


def score_of(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score that one call of a check holds, if it holds one. Call it while the comparison is running."""
    comparison, claim = outcome.comparison, outcome.comparison.claim
    if comparison.score:
        number = _literal_behind(*comparison.score[1], outcome.site)
        score: Score | None = replace(comparison.score[0], number=number)
        check.numbers = {"atol": number} if number else {}
    elif comparison.ratio or comparison.mismatch or outcome.site.tally or (claim and claim.is_tally):
        return None
    else:
        score = _around_a_baseline(outcome, check) or _in_a_bound(outcome, check)
    return score and replace(score, label=_label(outcome.site), passed=outcome.passed)


def _parsed(frame: FrameType, node: ast.AST, link: int, code_kinds: CodeKinds) -> ScoreLimit | None:
    # A helper's limit may be a constant for one caller only.
    key = node, link, frame.f_back and (frame.f_back.f_code, frame.f_back.f_lasti)
    if key not in _limits:
        _limits[key] = None
        with suppress(Exception):  # Source that can't be followed must not fail the test.
            _limits[key] = score_limit_at(node, link, context_of(frame), code_kinds)
    return _limits[key]


def _solved(parsed: ScoreLimit, measured: float, limit: float, frame: FrameType) -> Solved | None:
    """Solves the inequality for its score. Returns None if the values show a count, or a limit that was measured."""
    terms = [evaluated(term, frame) for term in terms_of(parsed.limit)]
    # JSON gives a perfect score as an integer, and nobody holds a count against a fraction.
    is_a_count = not is_a_float(measured) and (len(terms) > 1 or float(limit).is_integer())
    if is_a_count or not (parsed.is_stored or all(map(_looks_typed, terms))):
        return None
    solved = solve(parsed, float(measured), float(limit), frame)
    return solved if _is_a_limit(solved.limit) else None


def _score(solved: Solved) -> Score:
    return Score(
        name=text_of(solved.score),
        value=json_float(solved.value),
        side="at-least" if solved.is_a_floor else "at-most",
        limit=solved.limit,
        slope=solved.slope,
    )


def _in_a_bound(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score in a bound on a metric that torch didn't compute here, such as a word error rate."""
    comparison, site = outcome.comparison, outcome.site
    claim, frame, (value, limit) = comparison.claim, comparison.frame, comparison.metric_and_limit or (0, 0)
    if not (claim and frame and is_a_float(value) and is_a_number(limit)) or _is_from_torch(site, value):
        return None
    parsed = _parsed(frame, claim.node, 0, site.code_kinds)
    if not (parsed and parsed.measured is claim.metric and (solved := _solved(parsed, value, limit, frame))):
        return None
    if solved.score is claim.metric and check.code_tolerance.atol < _LEAST_ERROR_LIMIT:
        return None
    return replace(_score(solved), number=_literal_behind(solved.term, solved.term_value, site))


def _around_a_baseline(outcome: Outcome, check: Check) -> Score | None:
    """Returns the score in `x == approx(baseline)`, `abs(x - baseline) < margin` or the like."""
    comparison, claim, code = outcome.comparison, outcome.comparison.claim, check.code_tolerance
    if not (is_a_number(comparison.actual) and is_a_number(comparison.expected)):
        return None
    nodes = list(claim.operands or ()) if claim else operands_of(outcome.site.node)[:: -1 if comparison.swapped else 1]
    is_signed = comparison.bound and any(found and found.signed for found in comparison.bound.subtractions)
    if len(nodes) != 2 or (comparison.sides and not claim) or is_signed:
        return None
    nodes = [n.args[0] if isinstance(n, ast.Call) and callee(n) == "approx" and n.args else n for n in nodes]
    values = [comparison.actual, comparison.expected]
    if claim and comparison.frame:
        values = [evaluated(node, comparison.frame) for node in nodes]
        if not math.isclose(abs(values[0] - values[1]), comparison.actual):
            return None
    if code.rtol < _LEAST_TOLERANCE and code.atol <= _LEAST_TOLERANCE * min(map(abs, values)):
        return None
    if _is_from_torch(outcome.site, *values) or (side := _baseline_side(outcome.site, *nodes)) is None:
        return None
    value, baseline, measured = values[1 - side], values[side], nodes[1 - side]
    if not (is_a_float(value) and _is_a_limit(baseline) and (stored_operand(outcome) or _looks_typed(baseline))):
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


def _label(site: Site) -> str:
    """Returns the names that the loops around the check are at, such as a task's. They tell its scores apart."""
    names, running = [], {frame.f_code: frame for frame in frames_of(site)}
    for code, node in reversed(site.steps):
        loops = (
            [outer for outer, _ in ancestors(node) if isinstance(outer, ast.For)] if node and code in running else []
        )
        for variable in (name for loop in reversed(loops) for name in nodes_in(loop.target, ast.Name)):
            value = scope_of(running[code])(variable.id)
            name = value.get("name") if type(value) is dict else inspect.getattr_static(value, "name", value)
            names += [name] if type(name) is str and _LABEL.fullmatch(name) else []
    return " ".join(names)


def _is_from_torch(site: Site, *values: float) -> bool:
    return any(map(was_a_float32, values)) or _uses_torch(site)


@lru_cache(maxsize=4096)
def _uses_torch(site: Site) -> bool:
    with suppress(Exception):  # An object that can't be looked at must not fail the test.
        return uses_torch(frames_of(site))
    return True


def _is_a_limit(limit: float) -> bool:
    return math.isfinite(limit) and min(abs(limit), abs(limit - 1)) > _ROUNDING_ROOM


def _looks_typed(number: float) -> bool:
    return float(f"{number:.{_TYPED_DIGITS}g}") == number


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
