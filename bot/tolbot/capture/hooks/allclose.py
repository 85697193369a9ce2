"""Hooks `torch.allclose` and `Tensor.allclose` at the kernel.

A Python wrapper would break TorchScript, FX and `__torch_function__` tables.
"""

import sys
from contextlib import ExitStack

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.loops import all_true
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import never_compiled, override_kernel, require


def install(watcher: Watcher, stack: ExitStack) -> None:
    call_kernel = require(torch.ops.aten.allclose.default, "_op_dk")
    composite = torch._C.DispatchKey.CompositeExplicitAutograd

    def kernel(
        actual: torch.Tensor, expected: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> bool:
        __tracebackhide__ = True
        active = watcher.active
        iteration = (
            watcher.iteration(sys._getframe().f_back, (rtol, atol, equal_nan), actual, expected) if active else None
        )
        if iteration and iteration.loop:
            # This is allclose's own definition, and is quicker to call than its kernel. Plain tensors that
            # get here are already below autograd, autocast and dispatch modes.
            with torch._C.DisableTorchFunction():
                if all_true(torch.isclose(actual, expected, rtol, atol, equal_nan)):
                    watcher.record_loop_pass(iteration.loop, iteration.copy)
                    return True

        def decide(tolerance: Tolerance) -> bool:
            with unobserved():
                return bool(call_kernel(composite, actual, expected, tolerance.rtol, tolerance.atol, equal_nan))

        code = Tolerance(atol, rtol)
        if not active:
            return decide(code)
        return watcher.observe(Comparison("allclose", actual, expected, code, "allclose", equal_nan), decide, iteration)

    for key in {"CPU", watcher.device.spec.dispatch_key}:
        override_kernel(stack, "allclose", key, never_compiled(kernel))
