"""What `torch.cuda` and `torch.npu` have in common."""

from abc import abstractmethod
from contextlib import ExitStack
from functools import cache, cached_property
from types import ModuleType
from typing import Any, NamedTuple

import torch

from tolbot.devices.base import Device
from tolbot.devices.subprocess_probe import first_line, probe_in_subprocess, startup_error
from tolbot.tensors.internals.import_hooks import patch_in_place, when_imported
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import Function


class Chip(NamedTuple):
    name: str
    # Whether it has TF32 or HF32.
    has_reduced_precision: bool


class Accelerator(Device):
    """The base class of the CUDA and NPU devices."""

    # The vendor's command that lists its devices.
    _tool: str

    @property
    @abstractmethod
    def _module(self) -> Any: ...

    @abstractmethod
    def _read_chip(self) -> Chip:
        """Asks the driver which chip this is, which may initialise the device."""

    @cached_property
    def _chip(self) -> Chip:
        """The chip, read in a subprocess unless this process has already initialised the device."""
        try:
            return self._read_chip() if self._module.is_initialized() else probe_in_subprocess(self._read_chip, Chip)
        except (RuntimeError, AssertionError) as error:
            raise startup_error(self.name, error, self._tool) from None

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._module.manual_seed_all(seed)

    def allocations(self) -> int:
        return _allocation_counter(self._module).read()

    def failure(self) -> str | None:
        if not self._module.is_initialized():
            return None
        try:
            self._module.synchronize()
            with unobserved():
                torch.ones(1, device=self.name).item()
        except RuntimeError as error:
            return first_line(error)
        return None

    def release_memory(self) -> None:
        if self._module.is_initialized():
            self._module.empty_cache()


class _AllocationCounter:
    """Counts the allocator's allocations, across the resets that tests make when they measure memory."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._total = self._last = 0
        for owner in (module, torch.accelerator):
            if reset := getattr(owner, "reset_accumulated_memory_stats", None):
                patch_in_place(ExitStack(), reset, self._wrap_reset)

    def read(self) -> int:
        count = self._count()
        self._total += abs(count - self._last)
        self._last = count
        return self._total

    def _count(self) -> int:
        if not self._module.is_initialized():
            return 0
        stats = map(self._module.memory_stats_as_nested_dict, range(self._module.device_count()))
        return sum(device_stats["allocation"]["all"]["allocated"] for device_stats in stats)

    def _wrap_reset(self, original: Function) -> Function:
        def reset(*args: Any, **kwargs: Any) -> None:
            self.read()
            original(*args, **kwargs)
            self._last = self._count()

        return reset


_allocation_counter = cache(_AllocationCounter)


@cache
def allow_timing() -> None:
    """Lets Inductor benchmark kernels in deterministic mode.

    That mode raises at any timing that Inductor has not marked as safe, such as torch_npu's or a test's.
    """

    def lift_ban(benchmarking: ModuleType) -> None:
        vars(benchmarking)["may_ban_benchmarking"] = lambda: None

    when_imported(ExitStack(), "torch._inductor.runtime.benchmarking", lift_ban)
