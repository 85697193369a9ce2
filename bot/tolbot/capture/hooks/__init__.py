"""Hooks on the comparators, placed so that they also catch a comparator that a test imported by name."""

from contextlib import ExitStack
from types import FunctionType
from typing import Any

from tolbot.capture import current
from tolbot.capture.hooks import (
    allclose,
    arrays,
    ascend,
    ast_rewrite,
    bounds,
    custom,
    dynamo_same,
    equal,
    isclose,
    modules,
    pairs,
    scalars,
)
from tolbot.capture.watcher import Watcher
from tolbot.devices.convolutions import ConvolutionDetector
from tolbot.model.device_specs import CPU
from tolbot.tensors.internals.modes import unobserved


def install(
    watcher: Watcher, comparators: tuple[str, ...] = (), *, recording: bool = False, replaying: bool = False
) -> ExitStack:
    """Installs the hooks, and returns a stack that removes them when it is closed.

    Bounds and `torch.equal`, to which no entry applies, are hooked only when `recording`.
    """
    # Try the private APIs behind `unobserved` now, so that a missing one fails once and not in every test.
    with unobserved():
        pass
    with ExitStack() as stack:
        for family in (pairs, allclose, isclose, arrays, dynamo_same, ascend, scalars):
            family.install(watcher, stack)
        if recording:
            bounds.install(watcher, stack, replaying=replaying)
            equal.install(watcher, stack)

        def hook_module(functions: list[FunctionType], variables: dict[str, Any], rewritten: bool) -> None:
            if recording and not rewritten:
                ast_rewrite.recompile(stack, functions, variables)
            custom.discover(watcher, stack, functions)

        modules.visit_test_code(stack, watcher.locator.code_kinds, hook_module)
        if not recording and watcher.device.spec is not CPU:
            watcher.convolutions = ConvolutionDetector(watcher.device, stack)
        custom.install(watcher, stack, comparators)
        stack.callback(setattr, current, "watcher", current.watcher)
        current.watcher = watcher
        return stack.pop_all()
