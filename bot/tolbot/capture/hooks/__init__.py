"""Hooks on the comparators, placed where importing one by name cannot miss them."""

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
from tolbot.devices.convolutions import Convolutions
from tolbot.model.device_specs import CPU
from tolbot.tensors.internals.modes import unobserved


def install(
    watcher: Watcher, comparators: tuple[str, ...] = (), *, recording: bool = False, replaying: bool = False
) -> ExitStack:
    """Closing the returned stack removes the hooks. Those that no entry reaches are only for `recording`."""
    # The private APIs of `unobserved` are tried here, so that one that is gone doesn't fail each test in turn.
    with unobserved():
        pass
    with ExitStack() as stack:
        for family in (pairs, allclose, isclose, arrays, dynamo_same, ascend, scalars):
            family.install(watcher, stack)
        if recording:
            bounds.install(watcher, stack, replaying=replaying)
            equal.install(watcher, stack)

        def adopt(functions: list[FunctionType], variables: dict[str, Any], rewritten: bool) -> None:
            if recording and not rewritten:
                ast_rewrite.recompile(stack, functions, variables)
            custom.discover(watcher, stack, functions)

        modules.visit_test_code(stack, watcher.locator.code_kinds, adopt)
        if not recording and watcher.device.spec is not CPU:
            watcher.convolutions = Convolutions(watcher.device, stack)
        custom.install(watcher, stack, comparators)
        stack.callback(setattr, current, "watcher", current.watcher)
        current.watcher = watcher
        return stack.pop_all()
