"""Hooks hand-written bounds: `assert err.max() < tol`, `if sqnr < 40: raise`, `assertLess(err, 2 * ref_err)`.

They are recorded, as are the limits of scores, but entries don't apply to them.
"""

import ast
import operator
import sys
import unittest
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from tolbot.capture import bound_values, scores
from tolbot.capture.hooks import ast_rewrite
from tolbot.capture.hooks.common import is_watching, observe_assertion
from tolbot.capture.sites.inequalities import bound_skipped_by
from tolbot.capture.sites.syntax import Position, inequality_at, running_node
from tolbot.capture.watcher import Iteration, Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import read_float, unobserved
from tolbot.tensors.internals.monkeypatch import Function, replace

_OPERATORS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge, "Eq": operator.eq}


def install(watcher: Watcher, stack: ExitStack, *, replaying: bool) -> None:
    def listener(name: str, left: Any, right: Any, position: Position, link: int) -> Any:
        __tracebackhide__ = True
        result = _OPERATORS[name](left, right)
        if not is_watching(watcher):
            return result
        return on_inequality(sys._getframe(1), name, left, right, position, result, link)

    def call_listener(function: Function, name: str, position: Position) -> Function:
        def call(*operands: Any) -> Any:
            __tracebackhide__ = True
            left, right = (getattr(function, "__self__", None), *operands)[-2:]
            return on_inequality(sys._getframe(1), name, left, right, position, function(*operands))

        return call if is_watching(watcher) else function

    def on_inequality(
        frame: FrameType, name: str, left: Any, right: Any, position: Position, result: Any, link: int = 0
    ) -> Any:
        __tracebackhide__ = True
        iteration = _iteration(watcher, frame, left, right, result)
        if iteration and iteration.loop:
            watcher.record_loop_pass(iteration.loop, iteration.copy)
            return result
        node = inequality_at(frame.f_code.co_filename, position)
        sides = (left, right) if name[0] == "L" else (right, left)
        less = operator.le if "E" in name else operator.lt
        return _observe(watcher, frame, node, sides, less, result, (left, iteration), link)

    ast_rewrite.install(stack, listener, call_listener, replaying=replaying)
    for name in ("assertLess", "assertLessEqual", "assertGreater", "assertGreaterEqual"):
        replace(stack, unittest.TestCase, name, lambda original: _wrap_assertion(watcher, original, 1))
    if testing := sys.modules.get("numpy.testing"):
        replace(stack, testing, "assert_array_less", lambda original: _wrap_assertion(watcher, original, 0))


def _iteration(watcher: Watcher, frame: FrameType, metric: Any, limit: Any, result: Any) -> Iteration | None:
    """Looks up the fast path for a non-negative scalar metric that is compared with a number.

    The key includes the verdict, so only a pass finds its loop.
    """
    if not (watcher.test and watcher.test.loops and type(limit) is float and type(metric) in (float, torch.Tensor)):
        return None
    if torch._C._len_torch_dispatch_stack():
        return None
    with torch._C.DisableTorchFunction():
        if type(metric) is not float and (metric.ndim or not metric.is_cpu):
            return None
        try:
            value, verdict = metric if type(metric) is float else metric.item(), bool(result)
        except RuntimeError:  # It has no value to read, as under vmap.
            return None
    if value < 0:
        return None
    return watcher.iteration(frame, (limit, verdict), metric, 0.0)


def _observe(
    watcher: Watcher,
    frame: FrameType,
    node: ast.AST | None,
    sides: bound_values.Sides,
    less: Callable[..., Any],
    result: Any,
    shortcut: tuple[Any, Iteration | None],
    link: int,
) -> Any:
    """Observes an inequality if it is a bound or holds a score, and returns the result that the test should see.

    `shortcut` holds the operand that `_iteration` took as the metric, and what it returned.
    """
    __tracebackhide__ = True
    code_kinds = watcher.locator.code_kinds
    if (skipped := bound_skipped_by(node)) and _every(result, True):
        comparison = bound_values.comparison_of(frame, skipped, bound_values.values_in(frame, skipped), code_kinds)
        if comparison:
            comparison.returns = "<"
            watcher.observe(comparison, lambda _: True)
        return result
    comparison = bound_values.comparison_of(frame, node, sides, code_kinds)
    comparison = comparison or scores.comparison_of(frame, node, sides, code_kinds, link)
    if comparison is None or comparison.claim is None:
        return result
    comparison.returns, wanted = "<", not comparison.claim.negated
    holds = _every(result, wanted)

    def decide(tolerance: Tolerance) -> bool:
        nonlocal result, holds
        if tolerance is not comparison.code:
            result = bound_values.evaluate_with_tolerance(comparison, tolerance, sides, less)
            holds = _every(result, wanted)
        return holds

    iteration = shortcut[1] if comparison.actual is shortcut[0] and not (skipped or sides[0] is sides[1]) else None
    # Only a replay continues past a failure.
    if watcher.observe(comparison, decide, iteration) and not holds:
        return (result | True) if wanted else (result & False)
    return result


def _every(result: Any, wanted: bool) -> bool:
    """Returns whether every element of `result` equals `wanted`."""
    if type(result) is bool:
        return result is wanted
    if not getattr(result, "ndim", 0):
        return bool(read_float(result)) is wanted
    with unobserved():
        return bool(result.all()) if wanted else not result.any()


def _wrap_assertion(watcher: Watcher, original: Function, first: int) -> Function:
    """Wraps an assertion such as `assertLess`. `first` is the position of its first operand."""
    less = operator.le if "Equal" in original.__name__ else operator.lt
    order = -1 if "Greater" in original.__name__ else 1

    def assertion(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        sides, comparison = args[first : first + 2][::order], None
        if is_watching(watcher) and len(sides) == 2:
            frame = sys._getframe(1)
            node = running_node(frame)
            inequality = frame, node, sides, watcher.locator.code_kinds
            comparison = bound_values.comparison_of(*inequality) or scores.comparison_of(*inequality)
        if comparison is None:
            return original(*args, **kwargs)  # type: ignore[no-any-return]

        def call(tolerance: Tolerance) -> None:
            __tracebackhide__ = True
            if tolerance is comparison.code:
                original(*args, **kwargs)
            elif not _every(bound_values.evaluate_with_tolerance(comparison, tolerance, sides, less), True):
                raise AssertionError(f"{comparison.actual} is not within {tolerance}")

        return observe_assertion(watcher, comparison, call)

    return assertion
