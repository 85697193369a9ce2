"""`torch.npu`: one device that calls itself a 910B3.

`TEST_DEVICE_FAULT` plants a fault: `start` for a device that is listed and won't start, or the name of an operator
whose first result is to be 2% too large.
"""

import enum
import os
from types import SimpleNamespace

import torch

# What `transfer_to_npu` puts in `torch.cuda`.
__all__ = [
    "current_device",
    "device_count",
    "get_device_name",
    "get_rng_state",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "memory_stats_as_nested_dict",
    "set_rng_state",
    "synchronize",
]

CubeMathType = enum.IntEnum("CubeMathType", {"KEEP_DTYPE": 0, "USE_HF32": 3})
# The vendor's defaults. `cube_math_type`, once set, outranks `allow_hf32`.
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = SimpleNamespace(allow_hf32=True)
utils = SimpleNamespace(get_cann_version=lambda component="CANN": "0.0")

soc = "Ascend910B3"
fault = os.environ.get("TEST_DEVICE_FAULT")
options: dict[str, str] = {}
# How often the allocator's cache was emptied.
emptied = 0

_native = torch.ops.test_device
_generator = _native.generator()
_initialized = False


def init() -> None:
    global _initialized
    if fault == "start":
        raise RuntimeError("NPU error: aclInit failed, error code is 507008.\nThe driver does not answer.")
    if not _initialized:
        message = "NPU error: the parent process had started the device before it forked."
        os.register_at_fork(after_in_child=lambda: _native.fail_from_now_on(message))
    _initialized = True


def is_initialized() -> bool:
    return _initialized


def device_count() -> int:
    return int(os.environ.get("ASCEND_RT_VISIBLE_DEVICES") != "")


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return 0


def get_device_name(device=None) -> str:
    """Unlike CUDA's, it does not start the runtime that it asks."""
    return soc if _initialized else ""


def set_option(option: dict[str, str]) -> None:
    options.update(option)


def empty_cache() -> None:
    global emptied
    emptied += 1


def is_bf16_supported(including_emulation=False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device=None) -> None:
    torch.accelerator.synchronize()


def manual_seed(seed: int) -> None:
    _generator.manual_seed(seed)


def get_rng_state(device=None) -> torch.Tensor:
    return _generator.get_state()


def set_rng_state(state: torch.Tensor, device=None) -> None:
    _generator.set_state(state)


def memory_stats_as_nested_dict(device=None) -> dict:
    return {"allocation": {"all": {"allocated": _native.allocations()}}} if _initialized else {}


def reset_accumulated_memory_stats(device=None) -> None:
    _native.reset_allocations()


def _is_in_bad_fork() -> bool:
    return False


_lazy_init, manual_seed_all = init, manual_seed
