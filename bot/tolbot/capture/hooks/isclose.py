"""Hooks `assert torch.isclose(a, b)`, also through `.all()`.

The hook is registered at the autograd key, where PyTorch decomposes the operator, so dispatch modes see the same
operators as without it.
"""

import ast
from contextlib import ExitStack
from functools import partial

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.sites.result_use import is_asserted_first
from tolbot.capture.sites.syntax import parent
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function, never_compiled, override_kernel, require

_ISCLOSE = torch.ops.aten.isclose.default
# A mask that is stored or returned may be changed before it is asserted.
_KEPT = (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Return, ast.Lambda)


def install(watcher: Watcher, stack: ExitStack) -> None:
    decomposed = partial(require(_ISCLOSE, "_op_dk"), torch._C.DispatchKey.CompositeImplicitAutograd)

    def kernel(
        call_kernel: Function,
        actual: torch.Tensor,
        expected: torch.Tensor,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> torch.Tensor:
        __tracebackhide__ = True
        # Reading the verdict synchronizes with the device, which must not happen for a mask in library code.
        if not watcher.active or not is_check(watcher) or actual.is_meta:
            return call_kernel(actual, expected, rtol, atol, equal_nan)  # type: ignore[no-any-return]
        masks: list[torch.Tensor] = []

        def decide(tolerance: Tolerance) -> bool:
            with unobserved():
                masks.append(call_kernel(actual, expected, tolerance.rtol, tolerance.atol, equal_nan))
                return bool(masks[0].all())

        comparison = Comparison("isclose", actual, expected, Tolerance(atol, rtol), "isclose", equal_nan)
        passed = watcher.observe(comparison, decide)
        with unobserved():
            return masks[0].fill_(True) if passed else masks[0]

    for backend in {"CPU", watcher.device.spec.dispatch_key}:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::isclose", backend)
        hook = partial(never_compiled(kernel), _backend_kernel if has_kernel else decomposed)
        override_kernel(stack, "isclose", f"Autograd{backend}", hook)


def _backend_kernel(*arguments: object) -> object:
    """Calls the backend's own `isclose` kernel. torch_npu has one."""
    with torch._C._AutoDispatchBelowAutograd():
        return _ISCLOSE(*arguments)


def is_check(watcher: Watcher) -> bool:
    """Returns whether the running `isclose` call is a check, and not a mask that is used for something else."""
    site = watcher.locator.find(watcher.test.code, "isclose") if watcher.test else None
    if site is None or site.node is None:
        return False
    return site.tally is not None or not isinstance(parent(site.node), _KEPT) or is_asserted_first(site.node)
