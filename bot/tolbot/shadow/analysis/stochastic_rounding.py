"""Rounding by chance to a given precision, carried out on float64 values."""

import math
import zlib
from collections.abc import Callable
from functools import cache

import torch

from tolbot.tensors.dtypes import bits

# Rounding by chance errs this many times as much as rounding to nearest.
STOCHASTIC_ERROR_RATIO = math.sqrt(2)
_POOL = 1 << 20


class StochasticRounder:
    """Seeded noise, cut from one pool because drawing it afresh would cost more than the operators."""

    def __init__(self, *name: object) -> None:
        """The same name gives the same noise, whatever else has been drawn."""
        self._turn = zlib.crc32(repr(name).encode())

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        """In (-1, 1)."""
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
        """Up or down, by chance in proportion. Values that the precision holds stay as they are.

        This errs √2 times as much as rounding to nearest. Below `tiny` the spacing stops shrinking.
        """
        if significand >= 53:
            return flat * (1 + self.uniform(flat) * 2.0**-52)
        lift = torch.where(flat.abs() < tiny, torch.full_like(flat, tiny).copysign(flat), 0.0) if tiny else None
        chance = self._take(_pools()[0], len(flat)) >> (significand - 1)
        values = flat if lift is None else flat + lift
        rounded = chance.add_(values.view(torch.int64)).bitwise_and_(-1 << (53 - significand)).view(torch.float64)
        return rounded if lift is None else rounded.sub_(lift)

    def _take(self, pool: torch.Tensor, count: int) -> torch.Tensor:
        if count > _POOL // 2:
            return torch.cat([self._take(pool, _POOL // 2) for _ in range(-(-count // (_POOL // 2)))])[:count]
        self._turn = (self._turn * 1103515245 + 12345) % 2**31
        start = (self._turn >> 8) % (_POOL - count)
        return pool[start : start + count]


@cache
def _pools() -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch._C.Generator().manual_seed(0)
    integers = torch.randint(1 << 52, (_POOL,), generator=generator, device="cpu")
    return integers, integers.double() / (1 << 51) - 1
