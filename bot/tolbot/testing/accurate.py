"""`assert_accurate`: the ratio rule as an assertion."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tolbot.capture import current
from tolbot.capture.comparison import Comparison
from tolbot.model.entries import Tolerance
from tolbot.numerics.formats import FLOAT32, FLOAT64, bits_of
from tolbot.tensors.conversion import as_dense, dtype_name
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import MAX_ERROR_FACTOR, Ratio, measure_ratio
from tolbot.testing.trees import Path, format_path, leaves

MULTIPLIER, MULTIPLIER_FOR_16_BITS = 2.0, 3.0
_MAX_SHOWN = 8
Leaves = Mapping[Path, Any]


def assert_accurate(actual: Any, expected: Any, golden: Any, multiplier: float | None = None) -> None:
    """Asserts that the error of `actual` is at most `multiplier` times that of `expected`, against float64 `golden`.

    The errors are compared in RMS, and at the worst element with twice the allowance. `multiplier` is 2 by default,
    and 3 for a 16-bit result. The three may be tensors, arrays, numbers, or matching containers of them.
    """
    __tracebackhide__ = True
    actual_leaves, expected_leaves, golden_leaves = (dict(leaves(value)) for value in (actual, expected, golden))
    assert_all(compare("assert_accurate", actual_leaves, expected_leaves, golden_leaves, multiplier))


def compare(name: str, actual: Leaves, expected: Leaves, golden: Leaves, multiplier: float | None) -> list[Comparison]:
    """Pairs up the leaves of the three results by path, and returns a measured comparison for each."""
    __tracebackhide__ = True
    if multiplier is not None and not 0 < multiplier < math.inf:
        raise ValueError(f"multiplier is {multiplier}. Give a finite number above zero.")
    if not expected:
        raise ValueError("The reference holds no tensor or number, so nothing would be checked.")
    if unmatched := [
        format_path(path) or "the whole" for path in {**expected, **golden} if (path in golden) != (path in expected)
    ]:
        raise ValueError(f"The reference and the float64 result differ in structure, at {', '.join(unmatched[:4])}.")
    comparisons = []
    for path in {**expected, **actual}:
        actual_value, expected_value = actual.get(path), expected.get(path)
        narrow = bits_of(dtype_name(actual_value), 64) < FLOAT32.bits
        code = Tolerance(multiplier=float(multiplier or (MULTIPLIER_FOR_16_BITS if narrow else MULTIPLIER)))
        comparisons.append(Comparison(name, actual_value, expected_value, code, item=path, golden=golden.get(path)))
        with unobserved():
            _measure(comparisons[-1])
    return comparisons


def _measure(comparison: Comparison) -> None:
    """Fills in the comparison's ratio, or its mismatch of structure, shape or dtype. Integers must match exactly."""
    __tracebackhide__ = True
    if comparison.actual is None or comparison.expected is None:
        comparison.mismatch = f"only the {'reference' if comparison.actual is None else 'result'} has this item"
        return
    actual, expected, golden = map(as_dense, (comparison.actual, comparison.expected, comparison.golden))
    dtypes = [dtype_name(value) for value in (comparison.actual, comparison.expected, comparison.golden)]
    inexact = [dtype.startswith(("float", "bfloat", "complex")) for dtype in dtypes]
    if inexact[1] and bits_of(dtypes[2], 0) < FLOAT64.bits:
        raise TypeError(
            f"The golden value{format_path(comparison.item)} is {dtypes[2]}, not float64. Compute it in float64, "
            "on the CPU if the device has none: an NPU's `.double()` gives float32."
        )
    if not actual.shape == expected.shape == golden.shape:
        shapes = (tuple(tensor.shape) for tensor in (actual, expected, golden))
        comparison.mismatch = "the shapes differ: {} against the reference's {} and float64's {}".format(*shapes)
    elif inexact[0] != inexact[1]:
        comparison.mismatch = f"the dtypes differ: {dtypes[0]} against the reference's {dtypes[1]}"
    elif inexact[0]:
        comparison.ratio = measure_ratio(actual, expected, golden)
    else:
        comparison.code = Tolerance()


def assert_all(comparisons: Iterable[Comparison]) -> None:
    """Checks each comparison separately, then raises one error that reports all the failures."""
    __tracebackhide__ = True
    problems = [problem for comparison in comparisons if (problem := _check(comparison))]
    if problems:
        more = [f"... and {len(problems) - _MAX_SHOWN} more."] if len(problems) > _MAX_SHOWN else []
        raise AssertionError("\n".join(["Less accurate than the reference.", *problems[:_MAX_SHOWN], *more]))


def _check(comparison: Comparison) -> str | None:
    """Runs one comparison as a check, under its entry if it has one. Returns its failure message, or None."""
    __tracebackhide__ = True
    problem = None

    def decide(tolerance: Tolerance) -> bool:
        nonlocal problem
        problem = _problem(comparison, tolerance.multiplier or 0.0)
        return problem is None

    watcher = current.watcher
    passed = watcher.observe(comparison, decide) if watcher and watcher.active else decide(comparison.code)
    return None if passed else f"{format_path(comparison.item) or 'The result'}: {problem}."


def _problem(comparison: Comparison, multiplier: float) -> str | None:
    """Returns why the comparison fails with this multiplier, or None if it passes."""
    if comparison.mismatch:
        return comparison.mismatch
    if comparison.ratio:
        return None if comparison.ratio.needed <= multiplier else _describe_ratio(comparison.ratio, multiplier)
    with unobserved():
        differing = int((as_dense(comparison.actual).cpu() != as_dense(comparison.expected).cpu()).count_nonzero())
    return f"{differing:,} of its {dtype_name(comparison.actual)} values differ" if differing else None


def _describe_ratio(ratio: Ratio, multiplier: float) -> str:
    if ratio.nonfinite:
        return f"it or the float64 result is NaN or infinite in {ratio.nonfinite:,} of its elements"
    cosine = "" if ratio.cosine is None else f"; cosine similarity {ratio.cosine:.6f}"
    return (
        f"needs multiplier {ratio.needed:.3g}, and {multiplier:g} is allowed. Against float64, the RMS error is "
        f"{ratio.rmse:.3g} (reference {ratio.ref_rmse:.3g}) and the greatest {ratio.max_abs:.3g} (reference "
        f"{ratio.ref_max_abs:.3g}, up to {multiplier * MAX_ERROR_FACTOR:g}× allowed){cosine}"
    )
