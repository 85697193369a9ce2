"""Hooks `pytest.approx`, `math.isclose` and unittest's `assertAlmostEqual`."""

import math
import sys
import unittest
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import update_wrapper
from importlib.util import find_spec
from typing import Any

import pytest
import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.common import is_watching, observe_assertion, shapes_differ, within_tolerance
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.conversion import is_numeric
from tolbot.tensors.internals.monkeypatch import Function, never_compiled, replace

_APPROX_ABS, _APPROX_REL, _PLACES = 1e-12, 1e-6, 7
_ISCLOSE_PARAMETERS = ("atol", "abs_tol", None), ("rtol", "rel_tol", None)


def install(watcher: Watcher, stack: ExitStack) -> None:
    base: Any = type(pytest.approx(0.0)).__mro__[1]
    for kind in base.__subclasses__():
        if "__eq__" in vars(kind):
            replace(stack, kind, "__eq__", lambda original: _wrap_approx(watcher, original))
    replace(stack, unittest.TestCase, "assertAlmostEqual", lambda original: _wrap_almost_equal(watcher, original))
    stack.callback(setattr, math, "isclose", math.isclose)
    vars(math)["isclose"] = _as_a_builtin(math.isclose, never_compiled(_wrap_isclose(watcher, math.isclose)))


def _as_a_builtin(original: Function, hook: Function) -> Function:
    """Returns `hook` as a callable that, like a builtin and unlike a Python function, never binds as a method."""

    class Builtin:
        __call__ = staticmethod(hook)

        def __reduce__(self) -> str:
            return original.__name__

    return update_wrapper(Builtin(), original)


def _wrap_isclose(watcher: Watcher, original: Function) -> Function:
    def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
        __tracebackhide__ = True
        close = original(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
        if not is_watching(watcher) or not (is_numeric(a) and is_numeric(b)) or not (_is_float(a) or _is_float(b)):
            return close
        code = Tolerance(float(abs_tol), float(rel_tol))
        comparison = Comparison("math.isclose", a, b, code, "isclose", parameters=_ISCLOSE_PARAMETERS)
        return watcher.observe(
            comparison, lambda limit: close if limit is code else within_tolerance(comparison, limit)
        )

    return isclose


def _wrap_approx(watcher: Watcher, original: Function) -> Function:
    def __eq__(self: Any, actual: Any) -> Any:
        __tracebackhide__ = True
        # pytest compares each element again to explain a failure.
        wanted = is_watching(watcher) and not str(sys._getframe(1).f_globals.get("__name__")).startswith("_pytest.")
        comparison = _approx_comparison(self, actual) if wanted else None
        if comparison is None:
            return original(self, actual)

        def decide(tolerance: Tolerance) -> bool:
            __tracebackhide__ = True
            use_original = tolerance is comparison.code or comparison.mismatch
            return bool(original(self, actual)) if use_original else within_tolerance(comparison, tolerance)

        return watcher.observe(comparison, decide)

    return __eq__


def _approx_comparison(approx: Any, actual: Any) -> Comparison | None:
    """Describes `actual == approx`, or returns None if its operands or tolerances are not plain numbers."""
    expected, limits = approx.expected, (approx.abs, approx.rel)
    if not all(limit is None or (isinstance(limit, int | float) and limit >= 0) for limit in limits):
        return None
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        actual, expected = [actual[key] for key in expected], list(expected.values())
    elif isinstance(actual, torch.Tensor) and actual.requires_grad:
        return None  # pytest refuses it.
    operands = list(_numbers(actual, expected))
    if len(operands) < 2:
        return None
    rtol = (_APPROX_REL if approx.abs is None else 0.0) if approx.rel is None else approx.rel
    code = Tolerance(float(_APPROX_ABS if approx.abs is None else approx.abs), float(rtol))
    comparison = Comparison("approx", operands[0], operands[1], code, "==", bool(approx.nan_ok))
    # A number broadcasts against an array, but not against a list.
    broadcasts = is_numeric(actual) and is_numeric(expected) and not all(getattr(o, "shape", ()) for o in operands)
    comparison.mismatch = None if broadcasts else shapes_differ(comparison)
    comparison.governed = _is_float(operands[0])
    return comparison


def _numbers(*values: Any) -> Iterator[Any]:
    """Yields each value that is numeric, with lists of real numbers as arrays, and skips the rest."""
    for value in values:
        if is_numeric(value) and not isinstance(value, bool):
            yield value
        elif isinstance(value, list | tuple) and value and find_spec("numpy") and all(map(_is_real, value)):
            import numpy

            yield numpy.array([_plain(item) for item in value])


def _plain(number: Any) -> Any:
    """Returns a Python number. It uses `.item()`, so that the shadow sees a tensor's value being exported."""
    return number if isinstance(number, int) else number.item() if isinstance(number, torch.Tensor) else float(number)


def _is_real(value: Any) -> bool:
    """Returns whether the value is a real scalar. Booleans are not: a list that holds one is compared exactly."""
    if type(value) is int:
        return abs(value) < 2**53
    return (
        is_numeric(value) and not getattr(value, "shape", ()) and "float" in str(getattr(value, "dtype", type(value)))
    )


def _is_float(value: Any) -> bool:
    return Comparison("", value, value, Tolerance()).inexact


def _wrap_almost_equal(watcher: Watcher, original: Function) -> Function:
    def assertAlmostEqual(
        self: Any, first: Any, second: Any, places: Any = None, msg: Any = None, delta: Any = None
    ) -> None:
        __tracebackhide__ = True
        plain = is_numeric(first) and is_numeric(second) and (delta is None or (places is None and _is_real(delta)))
        if not is_watching(watcher) or not plain or not isinstance(places, int | None):
            return original(self, first, second, places, msg, delta)  # type: ignore[no-any-return]
        atol = float(f"5e{-1 - (_PLACES if places is None else places)}") if delta is None else float(delta)
        comparison = Comparison("assertAlmostEqual", first, second, Tolerance(atol))

        def call(tolerance: Tolerance) -> None:
            __tracebackhide__ = True
            if tolerance is comparison.code:
                original(self, first, second, places, msg, delta)
            else:
                size = float(abs(second))
                limit = tolerance.atol + (tolerance.rtol * size if size < float("inf") else 0.0)
                original(self, first, second, None, msg, limit)

        return observe_assertion(watcher, comparison, call)

    return assertAlmostEqual
