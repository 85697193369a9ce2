"""torch_npu's `TestCase.assertRtolEqual`, whose own message is only "result error"."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.deciding import is_numeric, observe_assertion, shapes_differ, within
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.conversion import dtype_name
from tolbot.tensors.internals.late import reroute, when_imported
from tolbot.tensors.internals.patching import Function, require


def install(watcher: Watcher, stack: ExitStack) -> None:
    def hook(module: ModuleType) -> None:
        reroute(stack, require(module.TestCase, "assertRtolEqual"), lambda original: _wrap(watcher, original))

    when_imported(stack, "torch_npu.testing.testcase", hook)


def _wrap(watcher: Watcher, original: Function) -> Function:
    signature = inspect.signature(original)

    def assert_rtol_equal(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if not watcher.active:
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return _compare(watcher, original, call.arguments, ())

    return assert_rtol_equal


def _compare(watcher: Watcher, original: Function, given: dict[str, Any], path: tuple[object, ...]) -> None:
    __tracebackhide__ = True
    x, y = given["x"], given["y"]
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        for index, pair in enumerate(zip(x, y, strict=False)):
            # A list of numbers is one check, as a loop is.
            step = () if isinstance(pair[0], int | float) else (index,)
            _compare(watcher, original, given | {"x": pair[0], "y": pair[1]}, (*path, *step))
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
        # `prec` is also the share of elements that may be wrong by any amount, so an entry never goes there.
        if tolerance is comparison.code or comparison.mismatch:
            original(**given)
        elif not within(comparison, tolerance):
            given["self"].fail(f"result error: not within {tolerance}")

    observe_assertion(watcher, comparison, call)


def _as_compared(value: Any, other: Any) -> Any:
    if isinstance(value, Sequence) and isinstance(other, torch.Tensor):
        return torch.as_tensor(value, dtype=other.dtype, device=other.device)
    return value
