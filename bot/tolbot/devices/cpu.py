"""Any CPU, with or without emulated TF32."""

import itertools
import os
import platform
import shutil

import torch

from tolbot.devices import flags, tf32
from tolbot.devices.base import Device
from tolbot.devices.unsupported import hide_unsupported
from tolbot.model.device_specs import CPU
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.results import Flags, Machine

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


class CpuDevice(Device):
    spec = CPU

    def __init__(self) -> None:
        self._readings = itertools.count()

    def why_unavailable(self) -> str | None:
        return None

    def configure(self, mode: Mode) -> None:
        if mode == "tf32":
            raise InputError(
                "--mode tf32: the device is a CPU, which has no TF32. "
                "Use --mode emulated-tf32 to imitate an A100, or run with --device cuda or --device npu."
            )
        hide_unsupported()
        flags.make_deterministic()
        flags.allow_tf32(mode == "emulated-tf32")
        tf32.emulate(mode == "emulated-tf32")

    def flags(self) -> Flags:
        return {
            **flags.common_flags(),
            "mkldnn.matmul.fp32_precision": flags.precision("mkldnn", "matmul"),
            "mkldnn.conv.fp32_precision": flags.precision("mkldnn", "conv"),
            "threads": torch.get_num_threads(),
            **(flags.tf32_flags() if tf32.is_emulated() else {}),
        }

    def reduced_precision(self) -> tuple[bool, bool]:
        return flags.tf32_allowed() if tf32.is_emulated() else (False, False)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def allocations(self) -> int:
        """Returns a count that always grows: PyTorch keeps none for the CPU, which every test uses."""
        return next(self._readings)

    def failure(self) -> str | None:
        return None

    def release_memory(self) -> None:
        """Does nothing, since PyTorch caches no CPU memory."""

    def why_cannot_compile(self) -> str | None:
        return None if shutil.which(os.environ.get("CXX", "g++")) else "there is no C++ compiler. Install g++."

    def describe(self) -> Machine:
        architecture = platform.machine().lower()
        chip = _ARCHITECTURES.get(architecture, architecture)
        name = f"{chip} CPU ({torch.backends.cpu.get_cpu_capability()})"
        return Machine(device=self.name, chip=chip, name=name, torch=str(torch.__version__), flags=self.flags())
