"""Traces `tl.dot` and `tl.dot_scaled`, in the precision that they have on the launch's target."""

from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl

from tolbot.numerics.formats import FP8_SUM
from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.builder import ArithmeticBuilder, is_traced
from tolbot.shadow.tape.triton.targets import WGMMA_DEPTH

# The relative error that remains when a matmul splits its operands into several narrower terms.
_MULTI_PASS_ERRORS = {"tf32x3": 2.0**-21, "bf16x3": 2.0**-16, "bf16x6": 2.0**-22}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


class ProductBuilder(ArithmeticBuilder):
    """The part of the tracing builder that handles matrix products."""

    def create_dot(self, a: Any, b: Any, total: Any, precision: str, max_num_imprecise_acc: int) -> Any:
        if not is_traced(a, b, total):
            return super().create_dot(a, b, total, precision, max_num_imprecise_acc)
        if not a.dtype.is_fp32() or (precision.startswith("tf32") and not self.target.has_tf32):
            precision = "ieee"
        if precision not in ("ieee", "tf32", *_MULTI_PASS_ERRORS):
            raise NoFloat64Error(f"it multiplies in {precision}")
        jitter = max(self.summing_jitter(total.dtype, a.data.shape[-1]), _MULTI_PASS_ERRORS.get(precision, 0.0))
        traits: dict[str, Any] = {"multiplicands": 2, "tf32": precision == "tf32", "jitter": jitter, "adds": True}
        in_fp8 = a.dtype.is_fp8() and b.dtype.is_fp8() and total.dtype.is_fp32()
        if in_fp8 and self.target.sums_fp8_imprecisely(a.data.shape, max_num_imprecise_acc):
            traits["on_chip"] = partial(_as_on_hopper, max_num_imprecise_acc)
            self.spend(total.data.size * a.data.shape[-1] // 8)
        return self.emit(lambda x, y, z: x @ y + z, (a, b, total), total.dtype, name="dot", **traits)

    def create_dot_scaled(self, *args: Any) -> Any:
        a, a_scale, a_format, b, b_scale, b_format, _, a_along_k, b_along_k, total = args
        left = self._dequantized(a, a_scale, a_format, a_along_k)
        right = self._dequantized(self._transposed(b), b_scale, b_format, b_along_k)
        return self.create_dot(left, self._transposed(right), total, "ieee", 0)

    def _dequantized(self, values: Any, scale: Any, format: Any, along_k: bool) -> Any:
        """Returns an operand in a microscaling format, whose last axis is the summed one, as float32."""
        if format.name == "E2M1":
            self.steer(values)
            axis, shape = -1 if along_k else -2, list(values.data.shape)
            shape[axis] *= 2
            nibbles = np.stack([values.data & 15, values.data >> 4], axis).reshape(shape)
            values = self.constant(tl.float32, _E2M1[nibbles])
        if scale is None:
            return values
        if not scale.dtype.is_floating():
            self.steer(scale)
            scale = self.constant(tl.float32, _E8M0[scale.data.astype(np.uint8)])
        group = values.data.shape[-1] // scale.data.shape[-1]
        return self.emit(lambda x, s: x * s.repeat_interleave(group, -1), (values, scale), tl.float32, name="mul")

    def _transposed(self, matrix: Any) -> Any:
        rank = matrix.data.ndim
        return self.create_trans(matrix, (*range(rank - 2), rank - 1, rank - 2))


def _as_on_hopper(span: int, a: torch.Tensor, b: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Computes `a @ b + total` as `wgmma` does for fp8. Each `span` terms, it hands its sum to a float32 one.

    An instruction aligns its products and the running sum to the largest of them, and truncates each, and the result.
    """
    a, b, total, depth = a.float(), b.float(), total.float(), a.shape[-1]
    running, total = (total, torch.zeros_like(total)) if span > depth else (torch.zeros_like(total), total)
    for end in range(WGMMA_DEPTH, depth + 1, WGMMA_DEPTH):
        products = a.T[end - WGMMA_DEPTH : end, :, None] * b[end - WGMMA_DEPTH : end, None, :]
        terms = torch.cat([products, running[None]])
        running = _truncated(terms, terms.abs().amax(0)).sum(0)
        running = _truncated(running, running)
        if end % span == 0:
            running, total = torch.zeros_like(total), total + running
    return (total + running).double()


def _truncated(values: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    unit = torch.exp2((largest.frexp().exponent - FP8_SUM.bits).clamp(min=-126).float())
    return (values / unit).trunc_().mul_(unit)
