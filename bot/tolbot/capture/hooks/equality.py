"""Hooks a failing `==` or `assertEqual` of integers, which may be tokens or indices. One that passes is not a check."""

import sys
import unittest
from contextlib import ExitStack, suppress
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks import ast_rewrite
from tolbot.capture.hooks.common import is_watching
from tolbot.capture.sites.equalities import may_be_chosen
from tolbot.capture.sites.stored_operands import operands_of
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.model.equalities import EQUALITY
from tolbot.tensors.integers import differing, holds_integers, side_by_side
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function, replace

# What the locator calls this comparator. For it, "==" is `approx`.
_RETURNS = "eq"


def install(watcher: Watcher, stack: ExitStack) -> None:
    def listener(left: Any, right: Any) -> Any:
        __tracebackhide__ = True
        result = left == right
        return result if result is True or not is_watching(watcher) else seen((left, right), result)

    def call_listener(function: Function) -> Function:
        def call(*given: Any) -> Any:
            __tracebackhide__ = True
            result, operands = function(*given), (getattr(function, "__self__", None), *given)[-2:]
            return result if result is True or len(operands) < 2 else seen(operands, result)

        return call if is_watching(watcher) else function

    def seen(operands: tuple[Any, ...], result: Any) -> Any:
        __tracebackhide__ = True
        return (result is False or result | True) if _goes_on(watcher, operands, result) else result

    ast_rewrite.listen_to_equalities(stack, listener, call_listener)
    for name in ("assertEqual", "assertListEqual", "assertTupleEqual", "assertSequenceEqual"):
        replace(stack, unittest.TestCase, name, lambda original: _wrap_assertion(watcher, original))


def _wrap_assertion(watcher: Watcher, original: Function) -> Function:
    def assertion(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        try:
            original(*args, **kwargs)
        except AssertionError:
            # `assertEqual` calls the others.
            is_inner = sys._getframe(1).f_globals.get("__name__") == "unittest.case"
            if is_inner or len(args) < 3 or not is_watching(watcher) or not _goes_on(watcher, args[1:3], None):
                raise

    return assertion


def _goes_on(watcher: Watcher, operands: tuple[Any, ...], result: Any) -> bool:
    """Observes integers that differ, and returns whether the test is to go on as if they didn't.

    `result` is what `==` gave, or None for an assertion that failed.
    """
    __tracebackhide__ = True
    comparison, returns = None, None if result is None else _RETURNS
    with suppress(RuntimeError, ValueError, TypeError, AttributeError):  # Odd operands must not fail the test.
        if not (watcher.test and all(map(holds_integers, operands))):
            return False
        # Reading a mask on an accelerator waits for the device, which only an assertion may do.
        if getattr(result, "is_cpu", True) and _is_true(result):
            return False
        site = watcher.locator.find(watcher.test.code, returns)
        is_asserted = site and not (site.discarded or site.tally) and all(map(may_be_chosen, operands_of(site.node)))
        if is_asserted and not _is_true(result):
            with unobserved():
                comparison = _comparison((operands[0], operands[1]), returns)
    return comparison is not None and watcher.observe(comparison, lambda _: False)


def _is_true(result: Any) -> bool:
    if result is None or result is False:
        return False
    with unobserved() if torch._C._len_torch_dispatch_stack() else torch._C.DisableTorchFunction():
        return bool(result.all())


def _comparison(operands: tuple[Any, Any], returns: str | None) -> Comparison | None:
    """Describes the comparison, unless no place holds two different integers, as when only the lengths differ."""
    first, second = side_by_side(operands, broadcast=True)
    if not differing(first, second).any():
        return None
    # Float8 values count by their bits, since a check's dtype must show that it has no tolerance.
    actual, expected = (side.view(torch.int64) if side.frac().any() else side.long() for side in (first, second))
    return Comparison(EQUALITY, actual, expected, Tolerance(), returns, governed=False, bitwise=True, written=operands)
