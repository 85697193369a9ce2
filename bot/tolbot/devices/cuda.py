"""NVIDIA GPUs."""

import os
import re
import subprocess
from functools import cached_property

import torch

from tolbot.devices import switches
from tolbot.devices.base import Device
from tolbot.model.device_specs import CUDA
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.results import Flags, Machine

_BRANDING = {"nvidia", "tesla", "geforce", "quadro", "grid", "generation", "gpu", "amd", "instinct"}


class CudaDevice(Device):
    spec = CUDA

    def absence(self) -> str | None:
        if torch.cuda.is_available():
            return None
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build, or use --device cpu."
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"no GPU is visible with CUDA_VISIBLE_DEVICES={visible!r}. Unset it, or name a GPU that exists."
        return (
            f"torch finds no GPU. Check that `nvidia-smi` lists one, that its driver supports CUDA "
            f"{torch.version.cuda}, and that a container was started with --gpus."
        )

    def configure(self, mode: Mode) -> None:
        switches.check_mode(mode, torch.cuda.get_device_name(), CUDA.reduced_format, self._has_tf32)
        if mode == "tf32" and _tf32_forbidden():
            raise InputError("--mode tf32: NVIDIA_TF32_OVERRIDE=0 keeps TF32 off. Unset it, or use --mode strict.")
        switches.make_deterministic()
        switches.allow_tf32(mode == "tf32")

    def flags(self) -> Flags:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return {
            **switches.common_flags(),
            **switches.tf32_flags(),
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
        allowed = switches.tf32_allowed()
        return allowed if any(allowed) and not _tf32_forbidden() and self._has_tf32 else (False, False)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)

    def allocations(self) -> int:
        if not torch.cuda.is_initialized():
            return 0
        stats = map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count()))
        return sum(gpu["allocation"]["all"]["allocated"] for gpu in stats)

    def describe(self) -> Machine:
        name = torch.cuda.get_device_name()
        return Machine(
            device=self.name,
            chip=chip_of(name),
            name=name,
            torch=str(torch.__version__),
            driver=self._driver,
            cuda=torch.version.cuda,
            flags=self.flags(),
        )

    @cached_property
    def _has_tf32(self) -> bool:
        return torch.cuda.is_tf32_supported()

    @cached_property
    def _driver(self) -> str | None:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        try:
            versions = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
        except (OSError, subprocess.SubprocessError):
            return None
        return versions[0] if versions else None


def chip_of(name: str) -> str:
    """The model without its memory size, form factor or MIG slice: "NVIDIA A100-SXM4-80GB" is "a100"."""
    whole_gpu = name.lower().partition(" mig ")[0]
    words = [found[0] for found in re.finditer(r"[a-z0-9]+", whole_gpu) if found[0] not in _BRANDING]
    if words and re.fullmatch(r"[a-z]+\d+[a-z]*", words[0]):
        return words[0]
    return "".join(word for word in words if not re.fullmatch(r"\d+gb", word)) or "unknown"


def _tf32_forbidden() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
