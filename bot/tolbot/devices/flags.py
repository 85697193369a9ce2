"""Reads and sets PyTorch's global flags, for every kind of device.

The setters in `torch._C` are used because the public ones raise once PyTorch's test utilities are imported.
"""

from typing import Any

import torch

from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.results import Flags

_C: Any = torch._C


def make_deterministic() -> None:
    # `torch.use_deterministic_algorithms` spends seconds importing Inductor, to set what `environment` has set.
    _C._set_deterministic_algorithms(True, warn_only=True)
    # Filling `torch.empty` with NaN would fail tests that pass under plain pytest.
    _C._set_deterministic_fill_uninitialized_memory(False)
    _C._set_mkldnn_deterministic(True)
    _C._set_cudnn_deterministic(True)
    _C._set_cudnn_benchmark(False)


def allow_nondeterministic_algorithms() -> None:
    _C._set_deterministic_algorithms(False, warn_only=False)


def allow_tf32(allowed: bool) -> None:
    """Turns TF32 on or off by the legacy flags, after which both APIs' getters and `cudnn.flags()` still work."""
    # An operator whose own setting is "none" inherits these, whatever the legacy flags say.
    for backend, operator in ("generic", "all"), ("cuda", "all"), ("mkldnn", "all"), ("mkldnn", "conv"):
        _C._set_fp32_precision_setter(backend, operator, "none")
    torch.set_float32_matmul_precision("highest")
    _C._set_cublas_allow_tf32(allowed)
    _C._set_cudnn_allow_tf32(allowed)


def tf32_allowed() -> tuple[bool, bool]:
    """Returns whether TF32 is allowed for `(matmuls, convolutions)`. Without cuDNN, a convolution is a matmul."""
    matmul = _is_tf32("matmul")
    return matmul, _is_tf32("conv") if _C._get_cudnn_enabled() else matmul


def tf32_flags() -> Flags:
    return {"cuda.matmul.allow_tf32": _is_tf32("matmul"), "cudnn.allow_tf32": _is_tf32("conv")}


def common_flags() -> Flags:
    return {
        "deterministic_algorithms": _C._get_deterministic_algorithms(),
        "mkldnn.deterministic": _C._get_mkldnn_deterministic(),
    }


def precision(backend: str, operator: str) -> str:
    """Returns how float32 is computed: "ieee", "tf32" or "bf16". Unlike the legacy getters, this never raises."""
    setting: str = _C._get_fp32_precision_getter(backend, operator)
    return "ieee" if setting == "none" else setting


def check_mode(mode: Mode, chip: str, format_name: str, has_format: bool) -> None:
    """Refuses a mode that an accelerator cannot run."""
    if mode == "emulated-tf32":
        raise InputError(
            f"--mode emulated-tf32: runs on the CPU only, and the device is {chip}. "
            f"Add --device cpu, or use --mode tf32 for real {format_name}."
        )
    if mode == "tf32" and not has_format:
        raise InputError(
            f"--mode tf32: {chip} has no {format_name}. Use --mode strict, or --device cpu --mode emulated-tf32."
        )


def _is_tf32(operator: str) -> bool:
    return precision("cuda", operator) == "tf32"
