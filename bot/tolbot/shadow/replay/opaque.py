"""Measures a kernel that has no twin.

The other side's twin is the truth, and the other side replayed at the kernel's precision is the yardstick.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch

from tolbot.numerics.formats import TF32
from tolbot.shadow.replay.dice import Dice
from tolbot.shadow.replay.evidence import Evidence
from tolbot.shadow.replay.execute import execute, in_tf32, real_value
from tolbot.shadow.replay.lanes import Lane
from tolbot.shadow.replay.limits import EXPLAINED
from tolbot.shadow.replay.operands import Side
from tolbot.shadow.replay.sizes import Size, between, size_of, spread, typical
from tolbot.shadow.tape.kernels.kernel import TracedKernel
from tolbot.shadow.tape.kernels.products import Reduced
from tolbot.shadow.tape.kernels.trace import NoTwinError
from tolbot.shadow.tape.ops import Kind, Op, Ref, descendants
from tolbot.shadow.tape.triton.launches import TritonLaunch
from tolbot.tensors.dtypes import bits

# A yardstick is a typical error. The limit on top of it leaves room for the worst order of summation.
_TYPICAL_SHARE = 0.6


class OpaqueError(NamedTuple):
    error: torch.Tensor
    yardstick: Size
    # The part of the yardstick that allows for no other order of summation.
    least: Size
    # Errors that rounding could have made, and how they were drawn.
    draws: list[torch.Tensor]
    lane: Lane


def kernel_dtype(ops: list[Op], result: torch.dtype) -> torch.dtype:
    return min((ref.dtype for op in ops for ref in op.outputs if ref.inexact), key=bits, default=result)


def is_own_twin(dtype: torch.dtype, other: Side) -> bool:
    """A much wider opaque side, such as a numpy reference, is as good as a twin."""
    return bits(dtype) >= 2 * bits(other.working_dtype)


def measure_opaque(evidence: Evidence, index: int, dtype: torch.dtype, others: torch.dtype) -> OpaqueError:
    """`dtype` is the kernel's precision. If the other side's, `others`, is no wider, its widenings are respected."""
    other = 1 - index
    error = evidence.minus(evidence.real[index], evidence.twins[other])
    recast = _to_recast(evidence, other, dtype) if bits(others) > bits(dtype) else {}
    computed = [op for op in evidence.ops[other] if evidence.kind(op) is Kind.COMPUTED]
    slack = {
        ref: most * (1.0 if op.tf32 else _TYPICAL_SHARE)
        for op in computed
        for ref, most in evidence.vetter.inner_errors(op, dtype).items()
    }
    allowed = set(map(_reduced, evidence.opaque(index))) if dtype == torch.float32 else ()
    cut = {op for op in computed if any(reduced.cuts(op.traits.products) for reduced in allowed)}
    slack |= {ref: most for op in cut for ref, most in _errors_of_tf32(op).items()}
    constants = {op for op in evidence.ops[other] if evidence.kind(op) is Kind.DATA}
    lane = Lane("opaque", "chance", recast=recast, slack=slack, loose_constants=constants)
    draws = between(evidence.draws(lane))
    ideal = evidence.deviations(Lane("ideal", "nearest", recast=recast, cut=cut))[other].nan_to_num(0.0, 0.0, 0.0)
    last_rounding = size_of(evidence.spacing(index) / math.sqrt(12)).scaled(1, math.sqrt(3))
    # The other side's operators were each vetted, so what it really errs is rounding too.
    least = last_rounding.at_least(size_of(ideal)).at_least(size_of(evidence.errors[other]))
    return OpaqueError(error, typical(draws).at_least(least), least, [*draws, ideal], lane)


def may_be_reduced(evidence: Evidence, index: int, dtype: torch.dtype, error: Size) -> bool:
    """Whether TF32 would explain the error, in products that the other side doesn't show or that no flag governs."""
    unseen = evidence.opaque(index)
    launched = any(isinstance(op.kernel, TritonLaunch) and op.device != "cpu" and not _is_traced(op) for op in unseen)
    if dtype != torch.float32 or not (launched or any(any(_reduced(op)) for op in unseen)):
        return False
    # float16 has as many digits, and a precision that is only tried on has no limit on its exponent.
    return error.within(measure_opaque(evidence, index, torch.float16, torch.float64).yardstick.scaled(*EXPLAINED))


def _reduced(op: Op) -> Reduced:
    """What was followed of a large launch tells more than the flags, which `tl.dot` ignores."""
    if isinstance(op.kernel, TracedKernel) and _is_traced(op):
        return Reduced(*[any(node.tf32 for node in op.kernel.trace.nodes)] * 3)
    return op.reduced


def _is_traced(op: Op) -> bool:
    with suppress(NoTwinError):
        return op.trace is not None
    return False


def _errors_of_tf32(op: Op) -> dict[Ref, torch.Tensor]:
    """One trial leaves some elements nearly right by chance, so two more shake the operands by as much."""
    dice = Dice("tf32", op.index)
    exact, cut = execute(op, real_value), execute(op, real_value, in_tf32)
    shaken = [execute(op, real_value, lambda _, tensor: dice.shake(tensor, 2.0**-TF32.bits)) for _ in range(2)]
    return {
        ref: spread([ref.view(trial[ref.version] - exact[ref.version]) for trial in (cut, *shaken)])
        for ref in op.outputs
        if ref.inexact and ref.version
    }


def _to_recast(evidence: Evidence, other: int, dtype: torch.dtype) -> dict[Op, torch.dtype]:
    """The operators of a wider reference that work on data. Tables made from nothing, like positions, stay wide."""
    ops = [op for op in evidence.program.ops if op in evidence.sides[other].ops]
    on_data = descendants(ops, [op for op in ops if evidence.kind(op) is Kind.DATA or op in evidence.inputs])
    return {
        op: dtype for op in on_data if all(bits(ref.dtype) > bits(dtype) for ref in op.outputs) and not op.traits.steps
    }
