"""Finds the fused kernels that torch_npu's Inductor backend should run as plain operators."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType

from tolbot.tensors.internals.late import when_imported

_PACKAGE = "torch_npu._inductor.ascend_npu_ir.ascend_npu_ir"
_SETTING = "force_fallback_kernel_names"
_CACHES = {
    "torch._inductor.config": ("fx_graph_cache", "fx_graph_remote_cache"),
    "torch._functorch.config": ("enable_autograd_cache", "enable_remote_autograd_cache"),
}


def uses_ascend_backend() -> bool:
    return f"{_PACKAGE}.config" in sys.modules


class _Setting(dict[str, bool]):
    """The backend asks it about each kernel that it makes. Names end in a counter that grows with every compile."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: list[str] = []
        self.positions: list[int] = []

    def __contains__(self, name: object) -> bool:
        if name not in self.asked:
            self.asked.append(str(name))
        return super().__contains__(name) or self.asked.index(str(name)) in self.positions


class AscendKernels:
    def __init__(self, stack: ExitStack) -> None:
        self._setting = _Setting()
        self._names: list[str] = []
        when_imported(stack, f"{_PACKAGE}.config", self._listen)

    def _listen(self, config: ModuleType) -> None:
        self._setting.update(getattr(config, _SETTING, {}))
        setattr(config, _SETTING, self._setting)
        # A cached graph would never ask.
        for module, caches in _CACHES.items():
            for cache in caches:
                setattr(import_module(module), cache, False)

    def keep_names(self) -> None:
        """After the first compile of the process, whose names are those that the test alone gets."""
        self._names = list(self._setting.asked)

    def search(self, passes: Callable[[], bool]) -> list[str]:
        """The fewest kernels whose fallback makes a rerun pass. Kernels are told apart by their order."""

        def mended_by(positions: list[int]) -> bool:
            self._setting.asked, self._setting.positions = [], positions
            return passes()

        everything = list(range(len(self._names)))
        needed = _fewest([], everything, mended_by) if everything and mended_by(everything) else []
        confirmed = bool(needed) and mended_by(needed)
        self._setting.positions = []
        return [self._names[position] for position in needed] if confirmed else []

    @staticmethod
    def setting(names: list[str]) -> str:
        return f"`from {_PACKAGE} import config; config.{_SETTING}.update({dict.fromkeys(names, True)})`"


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
