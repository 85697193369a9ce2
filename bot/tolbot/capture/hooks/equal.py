"""Hooks `torch.equal` and `Tensor.equal` at the kernel, like `allclose`. Entries don't apply to them."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks import equality
from tolbot.capture.hooks.common import shapes_differ
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function, never_compiled, override_kernel, require


def install(watcher: Watcher, stack: ExitStack) -> None:
    equality.install(watcher, stack)
    for key in {"CPU", watcher.device.spec.dispatch_key}:
        if torch._C._dispatch_has_kernel_for_dispatch_key("aten::equal", key):
            original = require(torch.library, "get_kernel")("aten::equal", key)
            override_kernel(stack, "equal", key, never_compiled(_wrap(watcher, original)), with_keyset=True)


def _wrap(watcher: Watcher, original: Any) -> Function:
    def kernel(keys: Any, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        __tracebackhide__ = True
        with unobserved():
            equal = bool(original.call_boxed(keys, actual, expected))
        # tolbot's float64 run compares tensors of its own while the test's frame is on the stack.
        if not watcher.active or str(sys._getframe(1).f_globals.get("__name__")).startswith("tolbot."):
            return equal
        comparison = Comparison("equal", actual, expected, Tolerance(), "equal", governed=False, bitwise=True)
        with unobserved():
            comparison.mismatch = shapes_differ(comparison)
        return watcher.observe(comparison, lambda _: equal)

    return kernel
