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
    """Returns whether one of torch_npu's Inductor backends has been imported."""
    return any(f"{package}.config" in sys.modules for package in _SETTINGS)


class _FallbackList(list[Any]):
    """Replaces a backend's list of fallback kernels, to answer the membership test that it makes for each kernel.

    The default backend requires a list, and skips the test if the list is empty, so this one is always true.
    """

    def __init__(self, given: Iterable[Any], should_fall_back: Callable[[Any], bool]) -> None:
        super().__init__(given)
        self._should_fall_back = should_fall_back

    def __bool__(self) -> bool:
        return True

    def __contains__(self, kernel: object) -> bool:
        return self._should_fall_back(kernel) or super().__contains__(kernel)

    def update(self, kernels: Iterable[Any]) -> None:
        """Adds kernels, for a project that treats this as the set or dict that it replaced."""
        self.extend(kernels)


class AscendKernels:
    """Notes the fused kernels that a backend compiles, and makes chosen ones fall back."""

    def __init__(self, stack: ExitStack) -> None:
        self._seen: list[str | int] = []
        self._positions: list[int] = []
        self._kernels: list[str | int] = []
        for package, name in _SETTINGS.items():
            when_imported(stack, f"{package}.config", partial(self._hook_config, name))

    def _hook_config(self, name: str, config: ModuleType) -> None:
        """Replaces the setting `name` in a backend's config, and turns the compile caches off."""
        given = getattr(config, name, "all")
        if given == "all":  # Nothing is left to search, or this release has no such setting.
            return
        setattr(config, name, _FallbackList(given, self._falls_back))
        if name == _SETTINGS[_BY_NUMBER]:
            vars(config)["dump_fx_graph"] = True  # A kernel falls back to its dumped FX graph.
        # A cached graph would never consult the setting.
        for module, caches in _CACHES.items():
            for cache in caches:
                setattr(import_module(module), cache, False)

    def _falls_back(self, kernel: str | int) -> bool:
        if kernel not in self._seen:
            self._seen.append(kernel)
        return self._seen.index(kernel) in self._positions

    def save_names(self) -> None:
        """Saves the kernels' names. Call it after the process's first compile.

        Names end in a counter, so only these are the ones that the test gets when it runs alone.
        """
        self._kernels = list(self._seen)

    def search(self, passes: Callable[[], bool]) -> list[str]:
        """Returns a minimal set of kernels whose fallback makes a rerun pass. Kernels are identified by their order."""

        def fixed_by(positions: list[int]) -> bool:
            self._seen, self._positions = [], positions
            return passes()

        everything = list(range(len(self._kernels)))
        needed = _minimal_subset([], everything, fixed_by) if everything and fixed_by(everything) else []
        confirmed = bool(needed) and fixed_by(needed)
        self._positions = []
        return [str(self._kernels[position]) for position in needed] if confirmed else []

    def setting(self, names: list[str]) -> str:
        """Returns the line of Python, in backticks, that makes these kernels fall back."""
        if numbers := [kernel for kernel in self._kernels if isinstance(kernel, int) and str(kernel) in names]:
            dump = "import os; os.environ['INDUCTOR_ASCEND_DUMP_FX_GRAPH'] = '1'"
            return f"`{dump}; from {_BY_NUMBER} import config; config.{_SETTINGS[_BY_NUMBER]} = {numbers}`"
        return f"`from {_BY_NAME} import config; config.{_SETTINGS[_BY_NAME]}.update({dict.fromkeys(names, True)})`"


def _minimal_subset(kept: list[int], candidates: list[int], fixed_by: Callable[[list[int]], bool]) -> list[int]:
    """Returns a minimal subset of `candidates` that fixes the failure together with `kept`.

    `kept` alone must not fix it, and `kept` with all of `candidates` must.
    """
    if len(candidates) == 1:
        return candidates
    left, right = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    for half in (left, right):
        if fixed_by(kept + half):
            return _minimal_subset(kept, half, fixed_by)
    from_left = _minimal_subset(kept + right, left, fixed_by)
    return from_left + _minimal_subset(kept + from_left, right, fixed_by)
