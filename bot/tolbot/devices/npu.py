"""Huawei Ascend NPUs, through torch_npu."""

import os
from functools import cached_property
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch

from tolbot.devices import flags
from tolbot.devices.accelerator import Accelerator, Chip, allow_timing
from tolbot.model.device_specs import NPU
from tolbot.model.entries import Mode
from tolbot.model.results import Flags, Machine

# torch_npu's number for the 910B1. The 910 family (a bare "910B" among them) and the 310P come before it.
_FIRST_SOC_WITH_HF32 = 220
_REDUCING_CUBE_MATH = ("ALLOW_FP32_DOWN_PRECISION", "USE_FP16", "USE_HF32")
_OVERFLOW_SWITCHES = ("INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE")


class NpuDevice(Accelerator):
    spec, _tool = NPU, "npu-smi info"

    def why_unavailable(self) -> str | None:
        try:
            if self._module.is_available():
                return None
        except (ImportError, OSError, RuntimeError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
                return f"torch_npu is not installed. Install its release for torch {torch.__version__}."
            return f"torch_npu does not load: {error}. Source CANN's set_env.sh, and match torch_npu to torch and CANN."
        if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
            return f"no NPU is visible with ASCEND_RT_VISIBLE_DEVICES={visible!r}. Unset it, or name one that exists."
        return "torch_npu finds no NPU. Check that `npu-smi info` lists one, and that a container has /dev/davinci*."

    def configure(self, mode: Mode) -> None:
        flags.check_mode(mode, self._chip.name, NPU.reduced_format, self._chip.has_reduced_precision)
        flags.make_deterministic()
        allow_timing()
        # The host computes the references.
        flags.allow_tf32(False)
        self._module.matmul.allow_hf32 = self._module.conv.allow_hf32 = mode == "tf32"
        if self._cube_math is not None:
            self._module.matmul.cube_math_type = type(self._cube_math)["USE_HF32" if mode == "tf32" else "KEEP_DTYPE"]
        if not self._chip.has_reduced_precision:
            # By default these chips may compute float32 in float16.
            self._module.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})

    def flags(self) -> Flags:
        cube_math = self._cube_math
        return {
            **flags.common_flags(),
            "npu.matmul.allow_hf32": self._module.matmul.allow_hf32,
            "npu.conv.allow_hf32": self._module.conv.allow_hf32,
            "npu.matmul.cube_math_type": None if cube_math is None else cube_math.name,
            **{name: os.environ.get(name) for name in (*NPU.environment, *_OVERFLOW_SWITCHES)},
        }

    def reduced_precision(self) -> tuple[bool, bool]:
        cube_math = self._cube_math
        matmuls = self._module.matmul.allow_hf32 if cube_math is None else cube_math.name in _REDUCING_CUBE_MATH
        allowed = bool(matmuls), bool(self._module.conv.allow_hf32)
        return allowed if any(allowed) and self._chip.has_reduced_precision else (False, False)

    def why_cannot_compile(self) -> str | None:
        if any(distributions(name="triton-ascend")):
            return None
        return "triton-ascend is not installed. Install the release that torch_npu's guide names."

    def describe(self) -> Machine:
        return Machine(
            device=self.name,
            chip=self._chip.name.lower(),
            name=self._chip.name,
            torch=str(torch.__version__),
            driver=self._version("DRIVER"),
            cann=self._version("CANN"),
            flags=self.flags(),
        )

    @cached_property
    def _module(self) -> Any:
        return import_module("torch_npu").npu

    def _read_chip(self) -> Chip:
        # Unlike CUDA's, this `get_device_name` does not start the runtime that it asks.
        self._module.init()
        soc = import_module("torch_npu.npu._backends").get_soc_version()
        return Chip(str(self._module.get_device_name()), soc >= _FIRST_SOC_WITH_HF32)

    @property
    def _cube_math(self) -> Any:
        """`cube_math_type`, or None. Once set, it cannot be unset and overrides matmul's `allow_hf32`."""
        return getattr(self._module.matmul, "cube_math_type", None)

    def _version(self, component: str) -> str | None:
        try:
            return str(self._module.utils.get_cann_version(component)) or None
        except (AttributeError, RuntimeError):
            return None
