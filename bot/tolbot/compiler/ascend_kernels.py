"""Finds the fused kernels that torch_npu's Inductor backends should run as plain operators."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from tolbot.tensors.internals.import_hooks import when_imported

# The MLIR backend knows a kernel by its name, and the default one by the number that its name ends in.
_BY_NAME, _BY_NUMBER = "torch_npu._inductor.ascend_npu_ir.ascend_npu_ir", "torch_npu._inductor"
_SETTINGS = {_BY_NAME: "force_fallback_kernel_names", _BY_NUMBER: "force_fallback_kernel_id"}
_CACHES = {
    "torch._inductor.config": ("fx_graph_cache", "fx_graph_remote_cache"),
    "torch._functorch.config": ("enable_autograd_cache", "enable_remote_autograd_cache"),
}


def uses_ascend_backend() -> bool:
    return any(f"{package}.config" in sys.modules for package in _SETTINGS)


class _Setting(list[Any]):
    """A backend asks it about each kernel. The default one wants a list, and asks only one that isn't empty."""

    def __init__(self, given: Iterable[Any], ask: Callable[[Any], bool]) -> None:
        super().__init__(given)
        self._ask = ask

    def __bool__(self) -> bool:
        return True

    def __contains__(self, kernel: object) -> bool:
        return self._ask(kernel) or super().__contains__(kernel)

    def update(self, kernels: Iterable[Any]) -> None:
        """A project may take it for the set or the dict that it replaced."""
        self.extend(kernels)


class AscendKernels:
    def __init__(self, stack: ExitStack) -> None:
        self._asked: list[str | int] = []
        self._positions: list[int] = []
        self._kernels: list[str | int] = []
        for package, name in _SETTINGS.items():
            when_imported(stack, f"{package}.config", partial(self._listen, name))

    def _listen(self, name: str, config: ModuleType) -> None:
        given = getattr(config, name, "all")
        if given == "all":  # Nothing is left to search, or this release has no such setting.
            return
        setattr(config, name, _Setting(given, self._falls_back))
        if name == _SETTINGS[_BY_NUMBER]:
            vars(config)["dump_fx_graph"] = True  # What it falls back to.
        # A cached graph would never ask.
        for module, caches in _CACHES.items():
            for cache in caches:
                setattr(import_module(module), cache, False)

    def _falls_back(self, kernel: str | int) -> bool:
        if kernel not in self._asked:
            self._asked.append(kernel)
        return self._asked.index(kernel) in self._positions

    def keep_names(self) -> None:
        """After the first compile of the process. Names end in a counter, and these are what the test alone gets."""
        self._kernels = list(self._asked)

    def search(self, passes: Callable[[], bool]) -> list[str]:
        """The fewest kernels whose fallback makes a rerun pass. Kernels are told apart by their order."""

        def mended_by(positions: list[int]) -> bool:
            self._asked, self._positions = [], positions
            return passes()

        everything = list(range(len(self._kernels)))
        needed = _fewest([], everything, mended_by) if everything and mended_by(everything) else []
        confirmed = bool(needed) and mended_by(needed)
        self._positions = []
        return [str(self._kernels[position]) for position in needed] if confirmed else []

    def setting(self, names: list[str]) -> str:
        if numbers := [kernel for kernel in self._kernels if isinstance(kernel, int) and str(kernel) in names]:
            dump = "import os; os.environ['INDUCTOR_ASCEND_DUMP_FX_GRAPH'] = '1'"
            return f"`{dump}; from {_BY_NUMBER} import config; config.{_SETTINGS[_BY_NUMBER]} = {numbers}`"
        return f"`from {_BY_NAME} import config; config.{_SETTINGS[_BY_NAME]}.update({dict.fromkeys(names, True)})`"


def _fewest(kept: list[int], candidates: list[int], mended_by: Callable[[list[int]], bool]) -> list[int]:
    """`kept` alone doesn't mend it, and with all of `candidates` it does."""
    if len(candidates) == 1:
        return candidates
    left, right = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    for half in (left, right):
        if mended_by(kept + half):
            return _fewest(kept, half, mended_by)
    from_left = _fewest(kept + right, left, mended_by)
    return from_left + _fewest(kept + from_left, right, mended_by)
