"""Huawei Ascend NPUs, through torch_npu."""

import os
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from tolbot.devices import switches
from tolbot.devices.base import Device
from tolbot.model.device_specs import NPU
from tolbot.model.entries import Mode
from tolbot.model.results import Flags, Machine

# torch_npu's number for the 910B1. The 910 family (a bare "910B" among them) and the 310P come before it.
_FIRST_SOC_WITH_HF32 = 220
_OVERFLOW_SWITCHES = ("INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE")


class NpuDevice(Device):
    spec = NPU

    def absence(self) -> str | None:
        try:
            if self._npu.is_available():
                return None
        except (ImportError, OSError, RuntimeError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
                return f"torch_npu is not installed. Install its release for torch {torch.__version__}."
            return f"torch_npu does not load: {error}. Source CANN's set_env.sh, and match torch_npu to torch and CANN."
        if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
            return f"no NPU is visible with ASCEND_RT_VISIBLE_DEVICES={visible!r}. Unset it, or name one that exists."
        return "torch_npu finds no NPU. Check that `npu-smi info` lists one, and that a container has /dev/davinci*."

    def configure(self, mode: Mode) -> None:
        switches.check_mode(mode, self._soc_name, NPU.reduced_format, self._has_hf32)
        switches.make_deterministic()
        # The host computes the references.
        switches.allow_tf32(False)
        self._npu.matmul.allow_hf32 = self._npu.conv.allow_hf32 = mode == "tf32"

    def flags(self) -> Flags:
        cube_math = getattr(self._npu.matmul, "cube_math_type", None)
        return {
            **switches.common_flags(),
            "npu.matmul.allow_hf32": self._npu.matmul.allow_hf32,
            "npu.conv.allow_hf32": self._npu.conv.allow_hf32,
            "npu.matmul.cube_math_type": None if cube_math is None else cube_math.name,
            **{name: os.environ.get(name) for name in (*NPU.environment, *_OVERFLOW_SWITCHES)},
        }

    def reduced_precision(self) -> tuple[bool, bool]:
        allowed = bool(self._npu.matmul.allow_hf32), bool(self._npu.conv.allow_hf32)
        return allowed if any(allowed) and self._has_hf32 else (False, False)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._npu.manual_seed_all(seed)

    def allocations(self) -> int:
        if not self._npu.is_initialized():
            return 0
        stats = map(self._npu.memory_stats_as_nested_dict, range(self._npu.device_count()))
        return sum(npu["allocation"]["all"]["allocated"] for npu in stats)

    def describe(self) -> Machine:
        return Machine(
            device=self.name,
            chip=self._soc_name.lower(),
            name=self._soc_name,
            torch=str(torch.__version__),
            driver=self._version("DRIVER"),
            cann=self._version("CANN"),
            flags=self.flags(),
        )

    @cached_property
    def _npu(self) -> Any:
        return import_module("torch_npu").npu

    @cached_property
    def _soc_name(self) -> str:
        # Unlike CUDA's, this `get_device_name` does not start the runtime that it asks.
        self._npu.init()
        return str(self._npu.get_device_name())

    @cached_property
    def _has_hf32(self) -> bool:
        return bool(import_module("torch_npu.npu._backends").get_soc_version() >= _FIRST_SOC_WITH_HF32)

    def _version(self, component: str) -> str | None:
        try:
            return str(self._npu.utils.get_cann_version(component)) or None
        except (AttributeError, RuntimeError):
            return None
