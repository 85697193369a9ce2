"""Hooks numpy's `allclose` and `isclose`, and `assert_allclose` with its relatives in `numpy.testing`."""

import importlib
import importlib.util
import inspect
import sys
from contextlib import ExitStack
from numbers import Real
from typing import Any

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.common import is_watching, observe_assertion, within_tolerance
from tolbot.capture.hooks.isclose import is_check
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.conversion import is_numeric
from tolbot.tensors.internals.import_hooks import patch_in_place
from tolbot.tensors.internals.monkeypatch import Function, replace


def install(watcher: Watcher, stack: ExitStack) -> None:
    if importlib.util.find_spec("numpy") is None:
        return
    import numpy

    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    # `allclose` looks `isclose` up in this module on each call.
    replace(stack, importlib.import_module(f"{core}.numeric"), "isclose", lambda f: _wrap_isclose(watcher, f))
    patch_in_place(stack, inspect.unwrap(numpy.isclose), lambda f: _wrap_mask(watcher, f))
    testing = importlib.import_module("numpy.testing._private.utils")
    replace(stack, testing, "assert_array_compare", lambda f: _wrap_assertion(watcher, f))
    patch_in_place(stack, testing.assert_almost_equal, lambda f: _wrap_almost_equal(watcher, f))


def _wrap_isclose(watcher: Watcher, original: Function) -> Function:
    """Wraps the `isclose` that `numpy.allclose` calls."""

    def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
        __tracebackhide__ = True
        wanted = watcher.active and sys._getframe(1).f_code.co_name == "allclose"
        comparison = _comparison("numpy.allclose", a, b, atol, rtol, equal_nan) if wanted else None
        if comparison is None:
            return original(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
        comparison.returns = "allclose"

        def decide(tolerance: Tolerance) -> bool:
            limits = {"atol": atol, "rtol": rtol} if tolerance is comparison.code else tolerance.fields()
            return bool(original(a, b, equal_nan=equal_nan, **limits).all())

        return watcher.observe(comparison, decide)

    return isclose


def _wrap_mask(watcher: Watcher, original: Function) -> Function:
    """Wraps `numpy.isclose` for tests that assert its mask."""

    def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
        __tracebackhide__ = True
        wanted = is_watching(watcher) and is_check(watcher)
        comparison = _comparison("numpy.isclose", a, b, atol, rtol, equal_nan) if wanted else None
        if comparison is None:
            return original(a, b, rtol, atol, equal_nan)
        comparison.returns, masks = "isclose", []

        def decide(tolerance: Tolerance) -> bool:
            limits = {"atol": atol, "rtol": rtol} if tolerance is comparison.code else tolerance.fields()
            masks.append(original(a, b, equal_nan=equal_nan, **limits))
            return bool(masks[0].all())

        return (masks[0] | True) if watcher.observe(comparison, decide) else masks[0]

    return isclose


def _wrap_assertion(watcher: Watcher, original: Function) -> Function:
    """Wraps `assert_array_compare`, so that the hook runs before numpy's own checks of shapes and NaN."""

    def assert_array_compare(compare: Function, x: Any, y: Any, *args: Any, **options: Any) -> None:
        __tracebackhide__ = True
        caller = sys._getframe(1)
        limits = _limits(caller.f_code.co_name, caller.f_locals) if watcher.active else None
        equal_nan = options.get("equal_nan", True)
        comparison = limits and _comparison(f"numpy.{caller.f_code.co_name}", x, y, *limits, equal_nan)
        if not comparison:
            return original(compare, x, y, *args, **options)  # type: ignore[no-any-return]
        raised = []

        def decide(tolerance: Tolerance) -> bool:
            import numpy

            def by_entry(a: Any, b: Any) -> Any:
                return numpy.isclose(a, b, rtol=tolerance.rtol, atol=tolerance.atol, equal_nan=equal_nan)

            is_from_code = tolerance is comparison.code
            header = (
                {}
                if is_from_code
                else {"header": f"Not equal to tolerance rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"}
            )
            try:
                original(compare if is_from_code else by_entry, x, y, *args, **(options | header))
            except AssertionError as error:
                raised.append(error)
                lines = str(error).splitlines()
                comparison.mismatch = next((s.strip("()") for s in lines if s.startswith(("(shapes", "(dtypes"))), None)
            return not raised

        if not watcher.observe(comparison, decide):
            raise raised.pop()
        return None

    return assert_array_compare


def _wrap_almost_equal(watcher: Watcher, original: Function) -> Function:
    """Wraps `assert_almost_equal`, which compares two numbers itself and passes only arrays on."""

    def assert_almost_equal(
        actual: Any, desired: Any, decimal: Any = 7, err_msg: Any = "", verbose: Any = True
    ) -> None:
        __tracebackhide__ = True
        are_numbers = all(isinstance(value, Real) and is_numeric(value) for value in (actual, desired))
        if not (are_numbers and is_watching(watcher)):
            return original(actual, desired, decimal, err_msg, verbose)  # type: ignore[no-any-return]
        code = Tolerance(1.5 * 10.0**-decimal)
        comparison = Comparison("numpy.assert_almost_equal", actual, desired, code, equal_nan=True)

        def call(tolerance: Tolerance) -> None:
            __tracebackhide__ = True
            if tolerance is code:
                original(actual, desired, decimal, err_msg, verbose)
            elif not within_tolerance(comparison, tolerance):
                raise AssertionError(f"{actual} and {desired} are not within {tolerance}")

        return observe_assertion(watcher, comparison, call)

    return assert_almost_equal


def _limits(assertion: str, variables: dict[str, Any]) -> tuple[Any, Any] | None:
    """Returns `(atol, rtol)` from the local variables of a `numpy.testing` assertion, or None for an unknown one."""
    match assertion:
        case "assert_allclose":
            return variables["atol"], variables["rtol"]
        case "assert_array_almost_equal":
            return 1.5 * 10.0 ** -variables["decimal"], 0.0
        case "assert_array_equal":
            return 0.0, 0.0
    return None


def _comparison(name: str, a: Any, b: Any, atol: Any, rtol: Any, equal_nan: bool) -> Comparison | None:
    """Describes one numpy comparison.

    Returns None for anything but plain numbers: objects, dates, masked arrays, or input that numpy will refuse.
    """
    import numpy

    try:
        arrays = [numpy.asanyarray(value) for value in (a, b, atol, rtol)]
    except (TypeError, ValueError, RuntimeError):
        return None
    if any(array.dtype.kind not in "biufc" or hasattr(array, "mask") for array in arrays):
        return None
    actual, expected, absolute, relative = arrays
    if not absolute.size or not relative.size:
        return None
    code = Tolerance(float(absolute.min()), float(relative.min()))
    # An entry's single number cannot replace a tolerance that differs from element to element.
    return Comparison(name, actual, expected, code, equal_nan=equal_nan, governed=absolute.size == relative.size == 1)
