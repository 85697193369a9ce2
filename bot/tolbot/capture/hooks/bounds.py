"""Bounds written by hand: `assert err.max() < tol`, `assert err <= 2 * ref_err`, `assertLess(err, tol)`.

They are recorded, and no entry reaches them.
"""

import ast
import math
import sys
import unittest
from contextlib import ExitStack
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from _pytest.assertion import rewrite

from tolbot.capture.comparison import Comparison, WrittenBound
from tolbot.capture.hooks.deciding import is_numeric, is_watching, observe_assertion
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.expressions import subtracted
from tolbot.capture.sites.inequalities import Inequality, bound_at
from tolbot.capture.sites.literals import span_of
from tolbot.capture.sites.locate import Claim
from tolbot.capture.sites.origins import Origins
from tolbot.capture.sites.syntax import node_at, ordered_sides
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.numerics.formats import FORMATS
from tolbot.tensors.conversion import as_tensor, dtype_name
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.patching import Function, never_compiled, replace, require
from tolbot.tensors.ratio import Ratio, quotient

_LISTENER = "_tolbot_inequality"


def install(watcher: Watcher, stack: ExitStack) -> None:
    def listener(result: Any, small: Any, large: Any) -> Any:
        __tracebackhide__ = True
        if not is_watching(watcher):
            return result
        comparison = _comparison(watcher, sys._getframe(1), small, large)
        if comparison is None:
            return result
        comparison.returns = "<"
        with unobserved():
            holds = bool(result.all() if hasattr(result, "all") else result)
        passed = watcher.observe(
            comparison, lambda limit: holds if limit is comparison.code else _meets(comparison, limit)
        )
        # Only a replay goes on past a failure.
        return result if passed == holds else (result | True) if passed else (result & False)

    setattr(rewrite, _LISTENER, never_compiled(listener))
    stack.callback(delattr, rewrite, _LISTENER)
    replace(stack, rewrite.AssertionRewriter, "visit_Compare", _reporting)
    # Modules that were rewritten without the listener must not be taken from pytest's cache.
    stack.callback(setattr, rewrite, "PYC_TAIL", require(rewrite, "PYC_TAIL"))
    vars(rewrite)["PYC_TAIL"] = f".tolbot1{rewrite.PYC_TAIL}"
    for name in ("assertLess", "assertLessEqual", "assertGreater", "assertGreaterEqual"):
        replace(stack, unittest.TestCase, name, lambda original: _wrap_method(watcher, original))


def _reporting(original: Function) -> Function:
    """pytest keeps both sides of a comparison in variables. A statement after its own hands them to the listener."""

    def visit(rewriter: Any, node: ast.Compare) -> Any:
        visited = original(rewriter, node)
        last = rewriter.statements[-1]
        sides = ordered_sides(node) and isinstance(last, ast.Assign) and ordered_sides(last.value)
        if sides and all(isinstance(side, ast.Name | ast.Constant) for side in sides):
            name = last.targets[0].id
            call = ast.copy_location(rewriter.helper(_LISTENER, ast.Name(name, ast.Load()), *sides), node)
            # The function may be pickled to a process that has no listener.
            module = ast.Name("@pytest_ar", ast.Load())
            present = ast.Call(rewriter.builtin("hasattr"), [module, ast.Constant(_LISTENER)], [])
            rewriter.statements.append(ast.If(present, [ast.Assign([ast.Name(name, ast.Store())], call)], []))
        return visited

    return visit


def _wrap_method(watcher: Watcher, original: Function) -> Function:
    def method(self: Any, a: Any, b: Any, msg: Any = None) -> None:
        __tracebackhide__ = True
        small, large = (a, b) if "Less" in original.__name__ else (b, a)
        comparison = _comparison(watcher, sys._getframe(1), small, large) if is_watching(watcher) else None
        if comparison is None:
            return original(self, a, b, msg)  # type: ignore[no-any-return]

        def call(tolerance: Tolerance) -> None:
            __tracebackhide__ = True
            if tolerance is comparison.code:
                original(self, a, b, msg)
            elif not _meets(comparison, tolerance):
                self.fail(f"{small} is not within {tolerance}")

        return observe_assertion(watcher, comparison, call)

    return method


def _comparison(watcher: Watcher, frame: FrameType, small: Any, large: Any) -> Comparison | None:
    """The error against zero, under the limit as its tolerance."""
    if isinstance(small, int) or not is_numeric(small) or not is_numeric(large) or dtype_name(small) not in FORMATS:
        return None
    bound = _bound_at(frame.f_code, frame.f_lasti, frame.f_code.co_filename)
    if bound is None:
        return None
    factor, offset = _value(bound.factor, frame), _value(bound.offset, frame) or 0.0
    try:
        error, limit, uniform = _tightest(small, large, offset)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
        return None
    if error < 0 or not limit >= 0:
        return None
    comparison = Comparison("bound", small, 0.0, Tolerance(limit), governed=False)
    node, value, kind = bound.limit, limit, ""
    if bound.measured or not uniform:
        # Such a limit changes with the input, so its factor is the tolerance.
        measured = min(max(limit - offset, 0.0) / (factor or 1.0), sys.float_info.max)
        comparison.code, comparison.golden = Tolerance(multiplier=factor or 1.0), 0.0
        comparison.ratio = Ratio(error, error, measured, measured, quotient(error - offset, measured))
        node, value, kind = (
            (bound.factor, factor, "the factor ") if bound.factor and factor else (node, 0.0, "a factor on ")
        )
    origins = watcher.locator.origins
    text, written = _written(bound, node, kind, origins, frame.f_code.co_filename)
    comparison.sides = text, "0"
    comparison.bound = written._replace(value=value or 0.0)
    comparison.claim = Claim(bound.node, bound.figure, bound.negated)
    return comparison


def _tightest(small: Any, large: Any, offset: float) -> tuple[float, float, bool]:
    """The error and the limit where the error comes nearest to it, and whether all elements have that limit."""
    with unobserved():
        if not getattr(small, "shape", ()) and not getattr(large, "shape", ()):
            return _number(small), _number(large), True
        sides = torch.broadcast_tensors(*(as_tensor(side).cpu().double() for side in (small, large)))
        errors, limits = (side.flatten() for side in sides)
        worst = int(((errors - offset) / (limits - offset)).nan_to_num(0.0, math.inf, -math.inf).argmax())
        return float(errors[worst]), float(limits[worst]), bool((limits == limits[0]).all())


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


@lru_cache(maxsize=4096)
def _bound_at(code: CodeType, instruction: int, filename: str) -> Inequality | None:
    """`filename` is part of the key because equal code objects may come from different files."""
    bound = bound_at(node_at(code, instruction), {})
    return bound if bound and not (bound.flipped or bound.tally) else None


@lru_cache(maxsize=4096)
def _written(bound: Inequality, node: ast.expr, kind: str, origins: Origins, filename: str) -> tuple[str, WrittenBound]:
    """The error's text, and all else that doesn't depend on the call. `node` is what a person would edit."""
    span, operands = span_of(node, filename, origins), subtracted(bound.figure)
    sides = operands and (text_of(operands[0]), text_of(operands[1]))
    return text_of(bound.figure), WrittenBound(
        f"{kind}`{text_of(node)}` at {span.file}:{span.line}", span, node, 0.0, sides
    )


def _value(node: ast.expr | None, frame: FrameType) -> float | None:
    value = getattr(node, "value", None)
    if isinstance(node, ast.Name):
        value = frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def _meets(comparison: Comparison, tolerance: Tolerance) -> bool:
    """For replays that try another limit."""
    if comparison.ratio:
        return comparison.ratio.needed <= (tolerance.multiplier or 0.0)
    with unobserved():
        return float(as_tensor(comparison.actual).max()) <= tolerance.atol
