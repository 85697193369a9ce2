"""NVIDIA GPUs, and AMD's under ROCm, which torch also calls `cuda`."""

import itertools
import os
import re
import subprocess
import sys
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tolbot.devices import flags
from tolbot.devices.accelerator import Accelerator, Chip, allow_timing
from tolbot.devices.subprocess_probe import probe_in_subprocess
from tolbot.model.device_specs import CUDA
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.results import Flags, Machine

_BRANDING = {"nvidia", "tesla", "geforce", "quadro", "grid", "generation", "gpu", "amd", "instinct"}
# Only AMD's own package of the driver has a version. The one in the kernel has none.
_AMD_DRIVER = Path("/sys/module/amdgpu/version")


class CudaDevice(Accelerator):
    spec = CUDA
    _readings = itertools.count(1)

    def __init__(self) -> None:
        self._tool = "amd-smi list" if torch.version.hip else "nvidia-smi"

    def why_unavailable(self) -> str | None:
        if "torch_npu.contrib.transfer_to_npu" in sys.modules:
            return "`transfer_to_npu` redirects `torch.cuda` to the NPU. Use --device npu."
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build, or use --device cpu."
        if torch.cuda.is_initialized() or probe_in_subprocess(torch.cuda.is_available, bool):
            return None
        for name in CUDA.visibility if torch.version.hip else CUDA.visibility[:1]:
            if (visible := os.environ.get(name)) is not None:
                return f"no GPU is visible with {name}={visible!r}. Unset it, or name a GPU that exists."
        if torch.version.hip:
            return f"torch finds no GPU. Check that `{self._tool}` shows one, and that a container has /dev/kfd."
        return (
            f"torch finds no GPU. Check that `nvidia-smi` lists one, that its driver supports CUDA "
            f"{torch.version.cuda}, and that a container was started with --gpus."
        )

    def configure(self, mode: Mode) -> None:
        flags.check_mode(mode, self._chip.name, CUDA.reduced_format, self._chip.has_reduced_precision)
        if mode == "tf32" and _tf32_forbidden():
            raise InputError("--mode tf32: NVIDIA_TF32_OVERRIDE=0 keeps TF32 off. Unset it, or use --mode strict.")
        flags.make_deterministic()
        allow_timing()
        flags.allow_tf32(mode == "tf32")

    def flags(self) -> Flags:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return {
            **flags.common_flags(),
            **flags.tf32_flags(),
            "cudnn.enabled": cudnn.enabled,
            "cudnn.deterministic": cudnn.deterministic,
            "cudnn.benchmark": cudnn.benchmark,
            "cuda.matmul.allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
            "cuda.matmul.allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
            "cuda.matmul.allow_fp16_accumulation": matmul.allow_fp16_accumulation,
            "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
            "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        }

    def reduced_precision(self) -> tuple[bool, bool]:
        allowed = flags.tf32_allowed()
        return (
            allowed if any(allowed) and not _tf32_forbidden() and self._chip.has_reduced_precision else (False, False)
        )

    def allocations(self) -> int:
        """Returns the native allocator's count. Other allocators keep none, so an initialised GPU counts as in use."""
        uncounted = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() != "native"
        return next(self._readings) if uncounted else super().allocations()

    def why_cannot_compile(self) -> str | None:
        return None if find_spec("triton") else "Triton is not installed. Install the release that torch asks for."

    def describe(self) -> Machine:
        name = self._chip.name
        return Machine(
            device=self.name,
            chip=chip_of(name),
            name=name,
            torch=str(torch.__version__),
            driver=self._driver,
            cuda=torch.version.cuda,
            flags=self.flags(),
        )

    @property
    def _module(self) -> Any:
        return torch.cuda

    def _read_chip(self) -> Chip:
        return Chip(torch.cuda.get_device_name(), torch.cuda.is_tf32_supported())

    @cached_property
    def _driver(self) -> str | None:
        if torch.version.hip:
            return _AMD_DRIVER.read_text().strip() if _AMD_DRIVER.exists() else None
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        try:
            versions = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
        except (OSError, subprocess.SubprocessError):
            return None
        return versions[0] if versions else None


def chip_of(name: str) -> str:
    """Returns the GPU model without memory size, form factor or MIG slice: "NVIDIA A100-SXM4-80GB" gives "a100"."""
    whole_gpu = name.lower().partition(" mig ")[0]
    words = [found[0] for found in re.finditer(r"[a-z0-9]+", whole_gpu) if found[0] not in _BRANDING]
    if words and re.fullmatch(r"[a-z]+\d+[a-z]*", words[0]):
        return words[0]
    return "".join(word for word in words if not re.fullmatch(r"\d+gb", word)) or "unknown"


def _tf32_forbidden() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
