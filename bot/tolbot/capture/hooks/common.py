"""Helpers that several hooks share in order to pass on a comparator's own verdict."""

from collections.abc import Callable

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.conversion import as_dense
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.statistics import aligned, mismatches


def is_watching(watcher: Watcher) -> bool:
    """Returns whether a hook should act. Dynamo may trace into a hook, and must find only the original there."""
    return not torch.compiler.is_dynamo_compiling() and watcher.active


def within_tolerance(comparison: Comparison, tolerance: Tolerance) -> bool:
    """Returns whether the operands are within an entry's tolerance, for comparators that cannot express it."""
    with unobserved():
        operands = aligned(as_dense(comparison.actual), as_dense(comparison.expected))
        return not mismatches(*operands, tolerance, comparison.equal_nan).any()


def shapes_differ(comparison: Comparison, *, broadcast: bool = False) -> str | None:
    """Returns a message if the operands' shapes differ (with `broadcast`, if they don't broadcast), or else None."""
    first, second = (tuple(getattr(value, "shape", ())) for value in (comparison.actual, comparison.expected))
    fit = broadcast and all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
    return None if fit or first == second else f"the shapes differ: {first} and {second}"


def observe_assertion(watcher: Watcher, comparison: Comparison, call: Callable[[Tolerance], object]) -> None:
    """Observes a comparator that fails by raising. The test gets the comparator's own exception."""
    __tracebackhide__ = True
    raised = []

    def decide(tolerance: Tolerance) -> bool:
        __tracebackhide__ = True
        try:
            call(tolerance)
        except AssertionError as error:
            raised.append(error)
        return not raised

    if not watcher.observe(comparison, decide):
        raise raised.pop()
