"""Hooks `torch._dynamo.utils.same`, the comparator of PyTorch's model benchmarks."""

import inspect
import math
import threading
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.common import shapes_differ, within_tolerance
from tolbot.capture.sites.code_kinds import CodeKind
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.import_hooks import patch_in_place, when_imported
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function
from tolbot.tensors.ratio import measure_ratio, quotient


class _Recursion(threading.local):
    """The path to the current item and the items still to come, as `same` recurses into a container."""

    path: tuple[object, ...] = ()
    steps: deque[object] | None = None


def install(watcher: Watcher, stack: ExitStack) -> None:
    def hook(module: ModuleType) -> None:
        watcher.locator.code_kinds.declare(module.same.__code__, CodeKind.COMPARATOR)
        patch_in_place(stack, module.same, lambda original: _wrap(watcher, original))

    when_imported(stack, "torch._dynamo.utils", hook)


def _wrap(watcher: Watcher, original: Function) -> Function:
    signature, recursion = inspect.signature(original), _Recursion()

    def same(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not watcher.active:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given, outer = call.arguments, (recursion.path, recursion.steps)
        path = (*recursion.path, recursion.steps.popleft()) if recursion.steps else recursion.path
        if comparison := _comparison(given, path):
            return watcher.observe(comparison, lambda tolerance: _decide(comparison, tolerance, original, given))
        recursion.path, recursion.steps = path, _steps(given["ref"])
        try:
            return original(*args, **kwargs)
        finally:
            recursion.path, recursion.steps = outer

    return same


def _steps(ref: Any) -> deque[object]:
    """Returns the keys or indices of a container, in the order in which `same` visits them."""
    if isinstance(ref, dict):
        return deque(sorted(ref.keys()))
    return deque(range(len(ref)) if isinstance(ref, list | tuple | deque | torch.nn.ParameterList) else ())


def _comparison(given: dict[str, Any], path: tuple[object, ...]) -> Comparison | None:
    """Describes one call of `same`, or returns None unless both operands are tensors or floats."""
    ref, res, golden, tol = given["ref"], given["res"], given["fp64_ref"], float(given["tol"])
    if not all(isinstance(value, torch.Tensor | float) for value in (ref, res)):
        return None
    # `same` gives the reference first to `allclose`, so `rtol` scales with the result.
    comparison = Comparison("same", ref, res, Tolerance(tol, tol), "same", given["equal_nan"], path)
    dtypes = [value.dtype if isinstance(value, torch.Tensor) else torch.get_default_dtype() for value in (ref, res)]
    if given["exact_dtype"] and dtypes[0] != dtypes[1]:
        comparison.mismatch = f"the dtypes differ: {dtypes[0]} and {dtypes[1]}"
    comparison.mismatch = comparison.mismatch or shapes_differ(comparison, broadcast=True)
    # No entry can replace the fixed threshold on cosine similarity.
    comparison.governed = not given["cos_similarity"]
    by_ratio = golden is not ref and getattr(golden, "dtype", None) == torch.float64 and comparison.governed
    dense = by_ratio and all(_is_dense(value, golden.shape) for value in (ref, res, golden))
    return _by_ratio(comparison, given) if dense and comparison.inexact and not comparison.mismatch else comparison


def _is_dense(value: Any, shape: torch.Size) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.shape == shape


def _by_ratio(comparison: Comparison, given: dict[str, Any]) -> Comparison:
    """Restates a call with a float64 reference under the ratio rule.

    The rule of `same` has no limit on the worst element, and passes anything within `tol` of the reference.
    """
    ref, res, golden = (given[name].detach() for name in ("ref", "res", "fp64_ref"))
    with unobserved():
        ratio, ref_ratio = measure_ratio(res, ref, golden), measure_ratio(ref, ref, golden)
    needed = math.inf if ratio.nonfinite else quotient(ratio.rmse - given["tol"] / 10, ref_ratio.rmse)
    needed = 0.0 if within_tolerance(comparison, comparison.code) else needed
    return replace(
        comparison,
        actual=given["res"],
        expected=given["ref"],
        code=Tolerance(multiplier=_multiplier(given)),
        golden=golden,
        ratio=replace(ratio, ref_rmse=ref_ratio.rmse, ref_max_abs=ref_ratio.max_abs, needed=needed),
        swapped=True,
    )


def _multiplier(given: dict[str, Any]) -> float:
    """Returns the multiplier that `same` uses. It computes this internally, where no hook can read it."""
    size, larger = given["fp64_ref"].numel(), given.get("use_larger_multiplier_for_smaller_tensor")
    if given.get("force_max_multiplier") or (larger and size <= 10):
        return 10.0
    if larger and size <= 500:
        return 8.0
    pointwise = given["ref"].ndim == 4 and given["ref"].shape[2:] == (1, 1)
    return 3.0 if size < 1000 or pointwise or given["tol"] >= 2e-2 or given["res"].dtype.itemsize == 2 else 2.0


def _decide(comparison: Comparison, tolerance: Tolerance, original: Function, given: dict[str, Any]) -> bool:
    __tracebackhide__ = True
    if tolerance is comparison.code or comparison.mismatch:
        return bool(original(**given))
    if comparison.ratio:
        return comparison.ratio.needed <= (tolerance.multiplier or 0.0)
    return within_tolerance(comparison, tolerance)
