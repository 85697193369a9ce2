"""Traces libdevice's functions, which the interpreter lacks."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.builder import SEMANTIC, ArithmeticBuilder

_AS_IN_TORCH = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow erf erfc erfcx erfinv sin cos tan asin acos atan atan2 sinh "
    "cosh tanh asinh acosh atanh hypot floor ceil trunc lgamma fmod copysign ldexp isnan isinf"
)
# Each function's name for `ArithmeticBuilder.elementwise`.
_ELEMENTWISE = {name: name for name in _AS_IN_TORCH.split()} | {
    **{f"{name}_rn": name for name in ("add", "sqrt", "rsqrt")},
    **{f"fast_{name}f": name for name in ("exp", "log", "log2", "log10", "pow")},
    **dict.fromkeys(("rint", "nearbyint"), "round"),
    **dict.fromkeys(("div_rn", "fast_dividef"), "divide"),
    **dict.fromkeys(("finitef", "isfinited"), "isfinite"),
    "abs": "absolute",
    "sub_rn": "subtract",
    "mul_rn": "multiply",
    "rcp_rn": "reciprocal",
    "scalbn": "ldexp",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
}
# Conversions to integers: the function that rounds, and the type of the result.
_TO_INTEGER = {"llrint": ("rint", tl.int64), "llround": ("round", tl.int64)} | {
    f"{source}2{name}_{mode}": (rounding, dtype)
    for source in ("float", "double")
    for name, dtype in {"int": tl.int32, "ll": tl.int64}.items()
    for mode, rounding in {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}.items()
}


def is_libdevice(function: Any) -> bool:
    """Returns whether this is a function of the generic libdevice module, or of a back end's."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("triton.language.extra.") and module.endswith(".libdevice")


def call_libdevice(builder: ArithmeticBuilder, name: str, *args: Any) -> Any:
    """Traces a call of a libdevice function, or raises if it is not supported."""
    first, *rest = map(SEMANTIC.to_tensor, args)
    composed: dict[str, Callable[[], Any]] = {
        "exp10": lambda: call_libdevice(builder, "pow", SEMANTIC.scalar_constant(10.0, first.dtype), first),
        "saturatef": lambda: SEMANTIC.clamp(first, *map(SEMANTIC.to_tensor, (0.0, 1.0)), tl.PropagateNan.NONE),
        "round": lambda: tl.tensor(builder.emit(_round_away, [first.handle], first.dtype, decides=True), first.type),
        **dict.fromkeys(("fma", "fma_rn"), lambda: _fma(builder, first, *rest)),
    }
    if name in composed:
        return composed[name]()
    if name in _TO_INTEGER:
        rounding, dtype = _TO_INTEGER[name]
        return SEMANTIC.cast(call_libdevice(builder, rounding, first), dtype)
    if name not in _ELEMENTWISE:
        raise NoFloat64Error(f"it calls libdevice's `{name}`")
    operands = SEMANTIC.binary_op_type_checking_impl(first, *rest) if rest else (first,)
    result, kind = builder.elementwise(_ELEMENTWISE[name], *(x.handle for x in operands)), operands[0].type
    return tl.tensor(result, tl.block_type(result.dtype, kind.shape) if kind.is_block() else result.dtype)


def _fma(builder: ArithmeticBuilder, x: Any, y: Any, z: Any) -> Any:
    x, y = SEMANTIC.binary_op_type_checking_impl(x, y)
    x, z = SEMANTIC.binary_op_type_checking_impl(x, z)
    return tl.tensor(builder.create_fma(x.handle, y.handle, z.handle), z.type)


def _round_away(x: torch.Tensor) -> torch.Tensor:
    """Rounds to an integer as C does, with ties away from zero."""
    return x.trunc() + (x.frac() * 2).trunc().nan_to_num()
