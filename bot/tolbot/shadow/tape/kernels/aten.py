"""PyTorch's own operators as kernels, and the tables that give their traits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tolbot.numerics.thresholds import COARSE_STEPS, MAX_SUM_TERMS, PIXELS_PER_ULP, SUM_ULPS_DIVISOR
from tolbot.shadow.tape.kernels.reference_ops import reference_op, saved_arguments
from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp
from tolbot.shadow.tape.ops import Op, Ref, Traits
from tolbot.shadow.tape.schemas import base_name
from tolbot.shadow.tape.tf32 import MULTIPLICANDS, matmul_kind_of
from tolbot.shadow.tape.trace import NoFloat64Error, TraceOptions


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CASTS = _names("_to_copy copy")
_MOVES = _CASTS | _names(
    "clone cat stack flip roll repeat index index_select gather constant_pad_nd tril triu lift_fresh_copy "
    "select_backward slice_backward record_stream _cudnn_rnn_flatten_weight"
)
_CORRECTLY_ROUNDED = _names("add sub mul div neg sqrt abs where masked_fill maximum minimum amax amin clamp relu")
_DISCRETE = _names("floor ceil round trunc sign floor_divide heaviside")
_ADDS = _names("add sub addmm baddbmm addcmul addcdiv lerp index_add index_put scatter_add fma")
_SOLVERS = _names("solve cholesky linalg_inv linalg_lu linalg_qr linalg_svd linalg_eig linalg_lstsq linalg_pinv det")
_MODULUS_ARGUMENTS = {"remainder": "other", "fmod": "other", "frac": ""}
_GATE_ARGUMENTS = dict.fromkeys(("threshold_backward", "hardtanh_backward", "leaky_relu_backward"), "self")
_AMBIGUOUS = _names("_linalg_svd _linalg_eigh linalg_eig linalg_qr geqrf linalg_lu linalg_lu_factor_ex")
# Substrings of names, since each family has an operator for every backend, direction and number of dimensions.
_ROUND_INSIDE = _names(
    "attention transformer grid_sampler upsample batch_norm avg_pool3d _loss logit index_add index_put scatter_add "
    "scatter_reduce embedding col2im unfold_backward linspace logspace arange addbmm addr prod linalg_cross "
    "rnn lstm gru"
)


class AtenKernel:
    """One call of an operator. It runs in float64 through its reference op, or else through its CPU kernel."""

    trace = caveat = None

    def __init__(self, func: Any, arguments: Mapping[str, Any]) -> None:
        self.name = str(func.overloadpacket)
        self._func, self._base = func, base_name(func)
        self.traits = _traits(self._base, arguments, torch.Tag.pointwise in func.tags)
        self._saved_arguments: dict[str, Any] = {}

    def save_from_real_call(self, arguments: Mapping[str, Any], result: Any) -> None:
        """Saves what the reference op needs from the real call, such as a dropout mask, once that has returned."""
        self._saved_arguments = saved_arguments(self._base, arguments, result) if self._func.namespace == "aten" else {}

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        reference = reference_op(self._base, self._func._overloadname)
        if reference:
            return self._run_reference(reference, arguments)
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(self._func.name(), "CPU"):
            raise NoFloat64Error("the CPU has no such operator, and tolbot has no float64 implementation of it")
        return _tensors(self._func(**arguments))

    def _run_reference(self, reference: ReferenceOp, arguments: Mapping[str, Any]) -> list[torch.Tensor | None]:
        """Runs a reference op, and copies its results into `self` or the `out=` arguments as the schema requires."""
        schema = self._func._schema
        outs = [argument.name for argument in schema.arguments if argument.is_out]
        try:
            results = _tensors(
                reference(**{k: v for k, v in arguments.items() if k not in outs}, **self._saved_arguments)
            )
        except NoFloat64Error:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise NoFloat64Error(
                f"tolbot's implementation of it failed ({type(error).__name__}: {str(error)[:120]})"
            ) from error
        in_place = schema.name.endswith("_") and schema.returns
        for name, result in zip(["self"] if in_place else outs, results, strict=False):
            arguments[name].copy_(result)
        return results

    def inner_ulps(self, op: Op, output: Ref) -> float:
        """Returns one ULP, or more for a long sum or an operator that rounds its intermediate values."""
        steps = COARSE_STEPS if self.traits.rounds_inside else 1.0
        if "upsample" in self._base and "nearest" not in self._base:
            # The weights are the fractions of rounded coordinates, which lose a bit with each doubling of the size.
            steps = max(steps, max(op.arguments.get("input_size", op.inputs[0].size)[2:]) / PIXELS_PER_ULP)
        length = self._terms_per_element(op, output)
        return min(max(length, 1), MAX_SUM_TERMS) if self.traits.ambiguous else steps * ulps_of_a_sum(length)

    def _terms_per_element(self, op: Op, output: Ref) -> float:
        """Estimates how many terms are added up for one element of the result."""
        inputs, multiplicands = [ref for ref in op.inputs if ref.inexact], self.traits.multiplicands
        if not inputs or torch.Tag.pointwise in self._func.tags or self.traits.moves:
            return 1
        if not multiplicands:
            per_result = max(math.prod(ref.size) for ref in inputs) / max(math.prod(output.size), 1)
            return max(per_result, *(max(ref.size, default=1) for ref in inputs))
        if self._base == "matmul_backward":
            rows, columns = math.prod(inputs[0].size[:-1]), math.prod(inputs[0].size[-1:])
            return max(rows, columns)
        if "weight" not in op.arguments:
            return int(op.arguments[multiplicands[0]].size[-1])
        given, weight = op.arguments.get("grad_output", output).size, op.arguments["weight"].size
        return float(math.prod(given) / max(given[1], 1) if output.size == weight else math.prod(weight[1:]))


def _tensors(result: Any) -> list[torch.Tensor | None]:
    return [leaf for leaf in tree_leaves(result) if leaf is None or isinstance(leaf, torch.Tensor)]


def ulps_of_a_sum(terms: float) -> float:
    """Returns the error, in ULPs, that a correct sum of this many terms may have."""
    return max(math.sqrt(min(terms, MAX_SUM_TERMS)) / SUM_ULPS_DIVISOR, 1.0)


def _traits(name: str, arguments: Mapping[str, Any], pointwise: bool) -> Traits:
    real_sign = name == "sgn" and not arguments["self"].is_complex()
    overlapping = name.endswith("_backward") and ("pool" in name or "pad" in name)
    transposed = name == "convolution_backward" or bool(arguments.get("transposed"))
    return Traits(
        moves=name in _MOVES,
        casts=name in _CASTS,
        pointwise=pointwise or name in _CASTS or name in ("masked_fill", "floor_divide"),
        may_round_integers=name in _CASTS or name == "arange",
        correctly_rounded=name in _CORRECTLY_ROUNDED,
        discrete=name in _DISCRETE or real_sign or arguments.get("rounding_mode") is not None,
        modulus=_MODULUS_ARGUMENTS.get(name),
        gate=_GATE_ARGUMENTS.get(name),
        ambiguous=name in _AMBIGUOUS,
        rounds_inside=any(part in name for part in _ROUND_INSIDE) or overlapping or transposed,
        periodic=name in ("sin", "cos", "tan", "polar"),
        adds=name in _ADDS,
        solves=any(part in name for part in _SOLVERS),
        matmul_kind=matmul_kind_of(name),
        multiplicands=MULTIPLICANDS.get(name, ()),
    )
