"""Hooks torch_npu's `TestCase.assertRtolEqual`, whose own message is only "result error", and its `assertEqual`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.common import observe_assertion, shapes_differ, within_tolerance
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.conversion import as_dense, dtype_name, is_numeric
from tolbot.tensors.internals.import_hooks import patch_in_place, when_imported
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function, require
from tolbot.tensors.statistics import aligned, mismatches

Compare = Callable[[Watcher, Function, dict[str, Any], tuple[object, ...]], None]


def install(watcher: Watcher, stack: ExitStack) -> None:
    def hook(module: ModuleType) -> None:
        patch_in_place(stack, require(module.TestCase, "assertRtolEqual"), partial(_wrap, watcher, _rtol_equal))
        if "assertEqual" in vars(module.TestCase):
            patch_in_place(stack, module.TestCase.assertEqual, partial(_wrap, watcher, _equal))

    when_imported(stack, "torch_npu.testing.testcase", hook)


def _wrap(watcher: Watcher, compare: Compare, original: Function) -> Function:
    signature = inspect.signature(original)

    def assertion(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if not watcher.active:
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return compare(watcher, original, call.arguments, ())

    return assertion


def _rtol_equal(watcher: Watcher, original: Function, given: dict[str, Any], path: tuple[object, ...]) -> None:
    """Observes one `assertRtolEqual` call, item by item for lists. `given` holds its arguments by name."""
    __tracebackhide__ = True
    x, y = given["x"], given["y"]
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        for index, pair in enumerate(zip(x, y, strict=False)):
            # A list of numbers is one check, as a loop is.
            step = () if isinstance(pair[0], int | float) else (index,)
            _rtol_equal(watcher, original, given | {"x": pair[0], "y": pair[1]}, (*path, *step))
        return
    x, y = _as_compared(x, y), _as_compared(y, x)
    if not is_numeric(x) or not is_numeric(y):
        original(**given)
        return
    if given.get("auto_trans_dtype") and isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
        x = x.to(y.dtype)
    precision = float(given["prec16" if dtype_name(y) in ("float16", "bfloat16") else "prec"])
    comparison = Comparison("assertRtolEqual", x, y, Tolerance(precision, precision), item=path)
    if comparison.inexact and dtype_name(x) != dtype_name(y):
        comparison.mismatch = f"the dtypes differ: {dtype_name(x)} and {dtype_name(y)}"
    comparison.mismatch = shapes_differ(comparison) or comparison.mismatch

    def call(tolerance: Tolerance) -> None:
        __tracebackhide__ = True
        # `prec` is also the share of elements that may be wrong by any amount, so it is never set from an entry.
        if tolerance is comparison.code or comparison.mismatch:
            try:
                original(**given)
            except AssertionError:
                comparison.mismatch_tolerance = _looser_rule(comparison)
                raise
        elif not within_tolerance(comparison, tolerance):
            given["self"].fail(f"result error: not within {tolerance}")

    observe_assertion(watcher, comparison, call)


def _looser_rule(comparison: Comparison) -> Tolerance | None:
    """Returns the absolute or the relative tolerance alone, whichever leaves fewer mismatched elements.

    `assertRtolEqual` requires nearly all elements to be within `prec` absolutely, or nearly all relatively. Only
    bfloat16 gets the sum of both, so for that this returns None.
    """
    if comparison.mismatch or not comparison.inexact or comparison.dtype == "bfloat16":
        return None
    with unobserved():
        operands = aligned(as_dense(comparison.actual).cpu(), as_dense(comparison.expected).cpu())
        rules = Tolerance(comparison.code.atol, 0.0), Tolerance(0.0, comparison.code.rtol)
        return min(rules, key=lambda rule: int(mismatches(*operands, rule, True).count_nonzero()))


def _equal(watcher: Watcher, original: Function, given: dict[str, Any], path: tuple[object, ...]) -> None:
    """Observes one `assertEqual` call, item by item for lists. `given` holds its arguments by name."""
    __tracebackhide__ = True
    x, y, prec = given["x"], given["y"], given["prec"]
    if isinstance(x, list | tuple) and isinstance(y, list | tuple) and len(x) == len(y):
        for index, pair in enumerate(zip(x, y, strict=True)):
            step = () if isinstance(pair[0], int | float) else (index,)
            _equal(watcher, original, given | {"x": pair[0], "y": pair[1]}, (*path, *step))
        return
    if not all(isinstance(v, float) or (isinstance(v, torch.Tensor) and v.layout == torch.strided) for v in (x, y)):
        original(**given)
        return
    # `assertEqual` takes a string in the position of `prec` as the message.
    atol = given["self"].precision if prec is None or isinstance(prec, str) else prec
    comparison = Comparison("assertEqual", x, y, Tolerance(float(atol), 0.0), equal_nan=True, item=path)
    exact_dtype = getattr(given["self"], "exact_dtype", False) if given["exact_dtype"] is None else given["exact_dtype"]
    if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
        differ = f"the dtypes differ: {dtype_name(x)} and {dtype_name(y)}" if x.dtype != y.dtype else None
        comparison.mismatch = shapes_differ(comparison) or (differ if exact_dtype else None)

    def call(tolerance: Tolerance) -> None:
        __tracebackhide__ = True
        if tolerance is comparison.code or comparison.mismatch:
            original(**given)
        elif not within_tolerance(comparison, tolerance):
            given["self"].fail(f"not within {tolerance}")

    observe_assertion(watcher, comparison, call)


def _as_compared(value: Any, other: Any) -> Any:
    """Converts a sequence to a tensor like `other`, if `other` is a tensor."""
    if isinstance(value, Sequence) and isinstance(other, torch.Tensor):
        return torch.as_tensor(value, dtype=other.dtype, device=other.device)
    return value
