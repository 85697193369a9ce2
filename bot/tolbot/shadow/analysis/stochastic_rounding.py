"""Stochastic rounding of float64 tensors to a narrower format."""

import math
import zlib
from collections.abc import Callable
from functools import cache

import torch

from tolbot.tensors.dtypes import bits

# The RMS error of stochastic rounding is this many times that of rounding to nearest.
STOCHASTIC_ERROR_RATIO = math.sqrt(2)
_POOL = 1 << 20


class StochasticRounder:
    """Rounds and perturbs with seeded noise, sliced from one pool since fresh draws cost more than the operators."""

    def __init__(self, *name: object) -> None:
        """Seeds the rounder. The same name gives the same noise, whatever else has been drawn."""
        self._state = zlib.crc32(repr(name).encode())

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        """Returns uniform noise in (-1, 1), in the shape of `like`."""
        if like.is_complex():
            return torch.complex(self.uniform(like.real), self.uniform(like.real))
        return self._take(_pools()[1], like.numel()).view(like.shape)

    def perturb(self, tensor: torch.Tensor, share: float) -> torch.Tensor:
        """Moves each value by up to this share of itself."""
        if tensor.numel() > _POOL and not tensor.is_complex():
            return self.in_pieces(tensor.clone(), lambda piece: piece.addcmul_(piece, self.uniform(piece), value=share))
        return tensor * (1 + share * self.uniform(tensor))

    def in_pieces(self, dense: torch.Tensor, change: Callable[[torch.Tensor], object]) -> torch.Tensor:
        """Changes a tensor in place, with no large temporaries."""
        for piece in dense.as_strided((dense.numel(),), (1,)).split(_POOL // 2):
            change(piece)
        return dense

    def round_to(self, flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        tiny = torch.finfo(dtype).tiny
        return self.round(flat, bits(dtype), tiny if tiny > 1e-30 else 0.0)

    def round(self, flat: torch.Tensor, significand: int, tiny: float = 0.0) -> torch.Tensor:
        """Rounds each value up or down to `significand` bits, the nearer neighbour being proportionally more likely.

        Representable values stay as they are. The error is √2 times that of rounding to nearest. Below `tiny` the
        spacing stops shrinking, as it does for subnormals.
        """
        if significand >= 53:
            return flat * (1 + self.uniform(flat) * 2.0**-52)
        lift = torch.where(flat.abs() < tiny, torch.full_like(flat, tiny).copysign(flat), 0.0) if tiny else None
        random_bits = self._take(_pools()[0], len(flat)) >> (significand - 1)
        values = flat if lift is None else flat + lift
        rounded = random_bits.add_(values.view(torch.int64)).bitwise_and_(-1 << (53 - significand)).view(torch.float64)
        return rounded if lift is None else rounded.sub_(lift)

    def _take(self, pool: torch.Tensor, count: int) -> torch.Tensor:
        if count > _POOL // 2:
            return torch.cat([self._take(pool, _POOL // 2) for _ in range(-(-count // (_POOL // 2)))])[:count]
        self._state = (self._state * 1103515245 + 12345) % 2**31
        start = (self._state >> 8) % (_POOL - count)
        return pool[start : start + count]


@cache
def _pools() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the shared noise: random 52-bit integers, and the same scaled to (-1, 1)."""
    generator = torch._C.Generator().manual_seed(0)
    integers = torch.randint(1 << 52, (_POOL,), generator=generator, device="cpu")
    return integers, integers.double() / (1 << 51) - 1
