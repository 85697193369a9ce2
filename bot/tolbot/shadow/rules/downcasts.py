"""Rules for bugs that are themselves only rounding: a value in a dtype that is too narrow for it."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import permutations
from types import CodeType

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import NARROW_INSIDE_16_BITS, NARROW_INSIDE_32_BITS, REACH
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.quantizers import Unrounded, is_scaled_to_fit
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.ops import Kind, Op, ancestors, in_order
from tolbot.shadow.tape.trace import Node
from tolbot.shadow.tape.triton.launches import TritonLaunch
from tolbot.tensors.dtypes import bits, looks_rounded, name_of

_BELOW = "below both its inputs and its result"


def stray_cast(case: Case) -> Verdict | None:
    for index in case.followed:
        side = case.evidence.sides[index]
        if op := _stray_cast(side, case.evidence, case.recording.storages.ops, case.test_code):
            return _narrowed(case, side, op)
        for op in filter(case.evidence.program.computes, case.evidence.ops[index]):
            if (
                (node := _stray_inside(op) or _narrow_inside(op, case, index))
                and node.dtype
                and not _has_too(case.evidence, side, node.dtype)
            ):
                place = f"{case.naming.relative(node.file)}:{node.line}"
                found = (
                    f"{side.text} passes through {name_of(node.dtype)} at {place}, where its kernel works in float32"
                )
                return case.blame(op, Reason.STRAY_CAST, f"{found}. The error is rounding, but that may be a mistake")
    return None


def narrow_buffer(case: Case) -> Verdict | None:
    for side, other in permutations(case.evidence.sides):
        if op := _narrow_buffer(side, other, case.evidence, case.test_code):
            return _narrowed(case, side, op)
    return None


def narrow_constant(case: Case) -> Verdict | None:
    for index in case.followed:
        if op := _narrow_constant(case.evidence.sides[index], case.evidence, case.test_code):
            found = f"{case.text(index)} uses {case.naming.place(op)} in {_dtype(op)}, {_BELOW}"
            return case.blame(
                op, Reason.NARROW_CONSTANT, f"{found}. The error is rounding, but that dtype may be a mistake"
            )
    return None


def lost_integers(case: Case) -> Verdict | None:
    ops = (op for index in case.followed for op in case.evidence.ops[index])
    if op := next((op for op in ops if case.evidence.vetter.check(op).lost_integers), None):
        found = f"{case.naming.place(op)} holds whole numbers, such as positions, that are too large for {_dtype(op)}"
        return case.blame(op, Reason.LOST_INTEGERS, f"{found}. The error is rounding, but that may be a mistake")
    return None


def spare_codes(case: Case) -> Verdict | None:
    for op in case.evidence.program.ops:
        if isinstance(op.kernel, Unrounded) and op.kernel.reach < REACH:
            found = f"the codes that {case.naming.place(op)} makes reach only {op.kernel.reach:.0%} of their range"
            return case.blame(
                op, Reason.ROUNDS_ON_PURPOSE, f"{found}. The error is rounding, but the scale may be wrong"
            )
    return None


def _narrowed(case: Case, side: Side, op: Op) -> Verdict:
    found = f"{side.text} passes through {_dtype(op)} at {case.naming.place(op)}, {_BELOW}"
    return case.blame(op, Reason.STRAY_CAST, f"{found}. The error is rounding, but the cast may be a mistake")


def _dtype(op: Op) -> str:
    return name_of(op.outputs[0].dtype)


def _stray_cast(side: Side, evidence: Evidence, tape: list[Op], test_code: Collection[CodeType]) -> Op | None:
    """A cast below both the side's input and output precision, outside autocast.

    A test may cast its inputs down and its result up again: that is how it asks for the lower precision.
    """
    inputs = evidence.inputs
    data = [op for op in side.ops if op in inputs] or [op for op in side.ops if evidence.kind(op) is Kind.DATA]
    given = min((bits(ref.dtype) for op in data for ref in op.outputs if ref.inexact), default=64)
    floor = min(given, _result_bits(side, test_code), bits(_model_dtype(side)))
    asked_for = bits(dtype_before_final_casts(side, test_code))
    for op in in_order(side.ops):
        if op in inputs or op.autocast or not _narrows(op) or bits(op.outputs[0].dtype) >= floor:
            continue
        if _has_too(evidence, side, op.outputs[0].dtype) or (op.weight and not op.code):
            continue
        if op.backward:  # It mirrors a forward cast, which is the one to judge.
            forward = (other for other in tape if _narrows(other) and not other.backward)
            alike = [other for other in forward if other.outputs[0].dtype == op.outputs[0].dtype]
            if all(other.autocast or other.code in test_code for other in alike):
                continue
        before = ancestors(op.reads, inputs)
        on_inputs = not any(o.is_arithmetic and o.reads and o not in inputs for o in before)
        by_the_test = op.code in test_code and on_inputs
        if op.outputs[0].dtype.itemsize == 1 and (by_the_test or is_scaled_to_fit(op)):
            continue
        if not (by_the_test and asked_for <= bits(op.outputs[0].dtype)):
            return op
    return None


def _model_dtype(side: Side) -> torch.dtype:
    """The dtype that most of the weights behind a side are used in. Casting a model asks for that precision."""
    sizes: Counter[torch.dtype] = Counter()
    for version in {v for op in side.ops if not op.weight for v in op.reads if v.op.weight}:
        sizes[version.dtype] += version.length * version.dtype.is_floating_point
    return max(sizes, key=sizes.__getitem__, default=torch.float64)


def _stray_inside(op: Op) -> Node | None:
    """A cast in a traced kernel, below every tensor that the kernel is given."""
    floor = min((bits(ref.dtype) for ref in (*op.inputs, *op.outputs)), default=64)
    nodes = op.trace.nodes if op.trace else ()
    return next((n for n in nodes if n.casts and n.dtype and n.literal is None and bits(n.dtype) < floor), None)


def _narrow_inside(op: Op, case: Case, index: int) -> Node | None:
    """16-bit rounding in a launch, other than for a product, where the result shows it.

    If the result is itself 16-bit, only arithmetic counts whose result is then widened, as into an accumulator.
    """
    wide = bits(torch.float32)
    if not isinstance(op.kernel, TritonLaunch):
        return None
    nodes = op.kernel.trace.nodes
    if any(bits(ref.dtype) < wide for ref in op.outputs):
        nodes = [node for node in nodes if node in op.kernel.trace.widened and not node.casts]
        least = NARROW_INSIDE_16_BITS * case.stability[index].last_rounding
    else:
        least = NARROW_INSIDE_32_BITS * 2.0**-wide * case.evidence.scale(index)
    if not nodes or norm_of(case.evidence.errors[index]).rms < least:
        return None
    roles = case.stability[index].roles.of
    narrow = [n for n in nodes if n.dtype and bits(n.dtype) < wide and not (roles[n].operand or roles[n].table)]
    mended = narrow and case.stability[index].is_mended_by({roles[node] for node in narrow}.__contains__)
    return narrow[0] if mended else None


def _has_too(evidence: Evidence, side: Side, dtype: torch.dtype) -> bool:
    """Whether it is a float8 that the other side quantizes to as well, which makes it the point of the test."""
    others = (op for other, ops in zip(evidence.sides, evidence.ops, strict=True) if other is not side for op in ops)
    return dtype.itemsize == 1 and any(ref.dtype == dtype for op in others for ref in op.outputs)


def _narrow_constant(side: Side, evidence: Evidence, test_code: Collection[CodeType]) -> Op | None:
    """A constant or a table that was made below the side's input and output precision, where no cast asks for that."""
    inputs = evidence.inputs
    own = [op for op in in_order(side.ops) if op not in inputs]
    shared = {version.op for op in own for version in op.reads if version.op in inputs}
    # Where the sides share nothing, its inputs are what it drew or was given. Typed values are constants.
    drawn = {op for op in own if op.kind is Kind.DATA and (op.kernel or op.weight or not op.code)}
    given = [bits(ref.dtype) for op in shared or drawn for ref in op.outputs if ref.inexact]
    if any(map(_narrows, own)) or (shared and not given):
        return None
    floor = min([*given, _result_bits(side, test_code) if given else bits(side.working_dtype)])
    narrow = (op for op in own if op.outputs and bits(op.outputs[0].dtype) < floor)
    return next((op for op in narrow if _may_be_rounded(op, evidence) or evidence.vetter.check(op).errs), None)


def _may_be_rounded(op: Op, evidence: Evidence) -> bool:
    return evidence.kind(op) is Kind.DATA and any(looks_rounded(ref.version.real) for ref in op.outputs if ref.version)


def _narrow_buffer(side: Side, other: Side, evidence: Evidence, test_code: Collection[CodeType]) -> Op | None:
    """An opaque kernel's result in a precision that neither its side's result nor the other side ever has."""
    coarsest = min((bits(ref.dtype) for op in other.ops for ref in op.outputs), default=64)
    floor = min(coarsest, bits(dtype_before_final_casts(side, test_code)))
    unseen = (op for op in in_order(side.ops - other.ops) if evidence.kind(op) is Kind.OPAQUE)
    return next((op for op in unseen if any(bits(ref.dtype) < floor for ref in op.outputs)), None)


def _narrows(op: Op) -> bool:
    source = op.arguments.get("src", op.arguments.get("self")) if op.traits.casts else None
    if source is None or not op.outputs or not getattr(source, "inexact", False):
        return False
    return bits(op.outputs[0].dtype) < bits(source.dtype)


def _result_bits(side: Side, test_code: Collection[CodeType]) -> int:
    """The precision that the code under test gave. The test's own casts for the comparison add none."""
    *_, given = _final_moves(side, test_code)
    return min(bits(side.ref.dtype), bits(given))


def dtype_before_final_casts(side: Side, test_code: Collection[CodeType]) -> torch.dtype:
    """The coarsest dtype that the result has had since the code under test gave it."""
    return min(_final_moves(side, test_code), key=bits)


def _final_moves(side: Side, test_code: Collection[CodeType]) -> Iterator[torch.dtype]:
    """Yields the operand's dtype, then that before each move or cast that the test made of it."""
    yield side.ref.dtype
    version = side.ref.version
    # A step with no code stands for the operand's way through numpy or Python.
    while version and version.op.traits.moves and version.op.code in (None, *test_code) and version.op.reads:
        version = version.op.reads[-1]
        yield version.dtype
