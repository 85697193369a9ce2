"""Computes the signature of a tensor's values."""

from functools import cache

import torch

from tolbot.protocol.steps import Signature
from tolbot.tensors.chunks import iter_chunks, random_signs

# Above this, values are compressed, so that a mask of -1e9 doesn't drown the others.
_LARGE = 1e4
_WEIGHTS = 1 << 17


def flat_values(tensor: torch.Tensor, unit: float | None = None) -> torch.Tensor:
    """Returns the values flat and finite, in float64. Those above `unit` count by their logarithm."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = tensor.reshape(-1).to("cpu", torch.float64)
    if unit is None and (not len(flat) or float(torch.linalg.vector_norm(flat, torch.inf)) <= _LARGE):
        return flat
    return (flat / (unit or 1.0)).asinh_().nan_to_num_(733.0, 727.0, -727.0)


def signature_of(flat: torch.Tensor) -> Signature:
    products = flat.new_zeros(2)
    for start, (chunk,) in iter_chunks(flat):
        # Each chunk has the same weights, so a factor tells two that were swapped.
        products += (1 + start // _WEIGHTS * 0.618 % 1) * (_weights()[:, : len(chunk)] @ chunk)
    return Signature(len(flat), float(flat.norm()), *products.tolist())


def error_of(real: torch.Tensor, exact: torch.Tensor, unit: float | None = None) -> float:
    """Returns the 2-norm of the difference, on the scale of `flat_values`."""
    if real.shape != exact.shape:
        return torch.inf
    if unit is None and exact.is_floating_point() and exact.numel() and float(exact.norm(torch.inf)) <= _LARGE:
        return float(exact.sub(real).norm().nan_to_num(torch.inf, torch.inf))
    both = flat_values(torch.stack([real.to("cpu", exact.dtype), exact]), unit)
    return float(torch.dist(both[: len(both) // 2], both[len(both) // 2 :]))


@cache
def _weights() -> torch.Tensor:
    positions = torch.arange(2 * _WEIGHTS, device="cpu")
    sizes = 0.5 + (positions.double() * 0.7548776662466927).frac()
    return (sizes * random_signs(positions)).view(2, _WEIGHTS)
