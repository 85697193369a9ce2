"""A stand-in for torch_npu whose tensors really live on a second device. It imitates traits, never bits."""

import os

# Importing this package first would make torch import it again, half made.
_AUTOLOAD = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch  # noqa: E402

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = _AUTOLOAD

from torch_npu import _build  # noqa: E402

_build.load()
torch.utils.rename_privateuse1_backend("npu")

from torch_npu import _kernels, npu  # noqa: E402, F401

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
npu_linear = torch.ops.npu.npu_linear


def _autoload() -> None:
    """`import torch` calls this, through the entry point in `torch_npu-0.dist-info`."""
