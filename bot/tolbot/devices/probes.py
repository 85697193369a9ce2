"""Small computations whose correct result is known exactly, for `tolbot doctor`."""

from collections.abc import Callable

import torch
from torch.nn import functional

from tolbot.devices.base import Device
from tolbot.numerics.formats import FLOAT32

FLOAT32_BITS = FLOAT32.bits - 1
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def wrong_elements(device: Device, dtype: torch.dtype) -> int:
    """Counts the wrong elements in a matmul of matrices of -1, 0 and 1.

    No partial sum exceeds 256, so even bfloat16 holds each one exactly.
    """
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randint(-1, 2, shape, generator=generator) for shape in ((257, 256), (256, 129)))
    product = left.to(device.name, dtype) @ right.to(device.name, dtype)
    return int((product.cpu().double() != left @ right).sum())


def as_convolution(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Computes `left @ right` as a 1x1 convolution."""
    image = right.reshape(1, len(right), 16, -1)
    return functional.conv2d(image, left[:, :, None, None]).reshape(len(left), -1)


def mantissa_bits(device: Device, multiply: Multiply) -> int:
    """Returns how many mantissa bits of a float32 operand survive `multiply`.

    Each value 1 + 2**-k is multiplied by one, as the left operand and as the right.
    """
    size = 256
    bits = torch.arange(size) % FLOAT32_BITS + 1
    values = torch.tensor([1 + 2.0**-k for k in bits.tolist()], dtype=torch.float32).repeat(size, 1)
    moved, identity = values.to(device.name), torch.eye(size).to(device.name)
    lost = (multiply(moved, identity).cpu() != values) | (multiply(identity, moved).cpu() != values)
    return min(bits[lost.any(dim=0)].tolist(), default=FLOAT32_BITS + 1) - 1


def unrepeatable_results(device: Device, runs: int) -> list[str]:
    """Returns the names of the results that differ in any bit between runs from one seed."""
    first, *others = (_workload(device) for _ in range(runs))
    return [name for name, bits in first.items() if any(not torch.equal(bits, other[name]) for other in others)]


def _workload(device: Device) -> dict[str, torch.Tensor]:
    """Runs kernels that have faster implementations based on atomic additions. Returns each result's bits."""
    device.seed(0)
    images = torch.randn(8, 16, 32, 32, device=device.name, requires_grad=True)
    weight = torch.randn(32, 16, 3, 3, device=device.name, requires_grad=True)
    features = functional.conv2d(images, weight, padding=1)
    grad_images, grad_weight = torch.autograd.grad(features.square().sum(), (images, weight))
    rows = features.detach().reshape(-1, 32)
    buckets = (torch.arange(len(rows)) % 7).to(device.name)
    results = {
        "random numbers": images,
        "convolution": features,
        "convolution's input gradient": grad_images,
        "convolution's weight gradient": grad_weight,
        "matmul": rows.T @ rows,
        "index_add": rows.new_zeros(7, 32).index_add(0, buckets, rows),
        "sum": rows.sum(dim=0),
    }
    return {name: result.detach().cpu().contiguous().view(torch.int32) for name, result in results.items()}
