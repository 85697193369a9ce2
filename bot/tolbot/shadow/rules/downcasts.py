"""Rules for bugs whose only effect is rounding: a value is held in a dtype that is too narrow for it."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import permutations
from types import CodeType

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import MIN_QUANTIZER_RANGE_USED, NARROW_STEP_RATIO_16_BITS, NARROW_STEP_RATIO_32_BITS
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.dataflow import is_downcast
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.quantizers import SkippedRounding, is_scaled_to_fit
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.ops import Kind, Op, ancestors, in_order
from tolbot.shadow.tape.trace import Node
from tolbot.shadow.tape.triton.launches import TritonLaunch
from tolbot.tensors.dtypes import bits, looks_rounded, name_of

_LOWER_PRECISION = "a lower precision than both its inputs and its result"


def stray_cast(case: Case, *, strict: bool = False) -> Verdict | None:
    """Flags a downcast, or a 16-bit step inside a kernel, that neither the test nor autocast asked for.

    With `strict`, for an error that is far above the unavoidable, passing a dtype to a function doesn't ask for it.
    """
    for index in case.float64_sides:
        side = case.evidence.sides[index]
        if op := _find_stray_cast(side, case.evidence, case.recording.storages.ops, case.test_code, strict):
            return _stray_cast_verdict(case, side, op)
        for op in filter(case.evidence.interpreter.computes, case.evidence.ops[index]):
            if (
                (node := _stray_cast_in_trace(op) or _16_bit_step_in_launch(op, case, index))
                and node.dtype
                and not _is_shared_float8(case.evidence, side, node.dtype)
            ):
                place = f"{case.op_names.relative(node.file)}:{node.line}"
                message = (
                    f"{side.text} passes through {name_of(node.dtype)} at {place}, where its kernel works in float32"
                )
                return case.blame(op, Reason.STRAY_CAST, f"{message}. The error is rounding, but that may be a mistake")
    return None


def narrow_buffer(case: Case) -> Verdict | None:
    """Flags an opaque kernel that writes a lower precision than its side's result and the other side have."""
    for side, other in permutations(case.evidence.sides):
        if op := _find_narrow_buffer(side, other, case.evidence, case.test_code):
            return _stray_cast_verdict(case, side, op)
    return None


def narrow_constant(case: Case) -> Verdict | None:
    """Flags a constant or a table that was created in a lower precision than its side's inputs and result."""
    for index in case.float64_sides:
        if op := _find_narrow_constant(case.evidence.sides[index], case.evidence, case.test_code):
            message = f"{case.text(index)} uses {case.op_names.describe(op)} in {_dtype_name(op)}, {_LOWER_PRECISION}"
            return case.blame(
                op, Reason.NARROW_CONSTANT, f"{message}. The error is rounding, but that dtype may be a mistake"
            )
    return None


def lost_integers(case: Case) -> Verdict | None:
    """Flags an operator that rounds whole numbers, such as positions above 256 in bfloat16."""
    ops = (op for index in case.float64_sides for op in case.evidence.ops[index])
    if op := next((op for op in ops if case.evidence.checker.check(op).lost_integers), None):
        message = (
            f"{case.op_names.describe(op)} holds whole numbers, such as positions, too large for {_dtype_name(op)}"
        )
        return case.blame(op, Reason.LOST_INTEGERS, f"{message}. The error is rounding, but that may be a mistake")
    return None


def unused_quantizer_range(case: Case) -> Verdict | None:
    """Flags a quantizer that leaves much of its range unused, which suggests a wrong scale."""
    for op in case.evidence.interpreter.ops:
        if isinstance(op.kernel, SkippedRounding) and op.kernel.range_used < MIN_QUANTIZER_RANGE_USED:
            source = case.op_names.describe(op)
            message = f"the quantized values from {source} use only {op.kernel.range_used:.0%} of their range"
            return case.blame(
                op, Reason.ROUNDS_ON_PURPOSE, f"{message}. The error is rounding, but the scale may be wrong"
            )
    return None


def _stray_cast_verdict(case: Case, side: Side, op: Op) -> Verdict:
    message = f"{side.text} passes through {_dtype_name(op)} at {case.op_names.describe(op)}, {_LOWER_PRECISION}"
    return case.blame(op, Reason.STRAY_CAST, f"{message}. The error is rounding, but the cast may be a mistake")


def _dtype_name(op: Op) -> str:
    return name_of(op.outputs[0].dtype)


def _find_stray_cast(
    side: Side, evidence: Evidence, tape: list[Op], test_code: Collection[CodeType], strict: bool
) -> Op | None:
    """Finds a cast, outside autocast, to a lower precision than both the side's inputs and its result.

    A test may cast its inputs down and its result up again: that is how it asks for the lower precision. It also does
    if the line that casts them runs for both sides, and so takes the dtype as an argument.
    """
    inputs = evidence.inputs
    data = [op for op in side.ops if op in inputs] or [op for op in side.ops if evidence.kind(op) is Kind.DATA]
    given = min((bits(ref.dtype) for op in data for ref in op.outputs if ref.inexact), default=64)
    min_bits = min(given, _result_bits(side, test_code), bits(_model_dtype(side)))
    asked_for = bits(dtype_before_final_casts(side, test_code))
    for op in in_order(side.ops):
        if op in inputs or op.autocast or not is_downcast(op) or bits(op.outputs[0].dtype) >= min_bits:
            continue
        if _is_shared_float8(evidence, side, op.outputs[0].dtype) or (op.weight and not op.code):
            continue
        if op.backward:  # A backward cast mirrors a forward one, so judge that one.
            forward = (other for other in tape if is_downcast(other) and not other.backward)
            alike = [other for other in forward if other.outputs[0].dtype == op.outputs[0].dtype]
            if all(other.autocast or other.code in test_code for other in alike):
                continue
        before = ancestors(op.reads, inputs)
        on_inputs = not any(o.is_arithmetic and o.reads and o not in inputs for o in before)
        by_the_test = op.code in test_code and on_inputs
        if op.outputs[0].dtype.itemsize == 1 and (by_the_test or is_scaled_to_fit(op)):
            continue
        # Each side may make its inputs for itself, as in `randn(n) / 16`.
        near_inputs = all(o in inputs or _maps_an_input(o, inputs) for o in before if o.is_arithmetic)
        if near_inputs and not strict and _runs_for_both(op, side, evidence):
            continue
        if not (by_the_test and asked_for <= bits(op.outputs[0].dtype)):
            return op
    return None


def _maps_an_input(op: Op, inputs: Collection[Op]) -> bool:
    return len(op.reads) <= 1 and all(version.op in inputs for version in op.reads)


def _runs_for_both(op: Op, side: Side, evidence: Evidence) -> bool:
    """Returns whether the arithmetic on a cast's line ran once for each side."""
    own, other = set(side.ops), {o for each in evidence.sides if each is not side for o in each.ops}
    here, there = (
        {o.instruction for o in ops if o.is_arithmetic and (o.code, o.line) == (op.code, op.line)}
        for ops in (own - other, other - own)
    )
    return bool(here) and here == there


def _model_dtype(side: Side) -> torch.dtype:
    """Returns the dtype in which a side uses most of its weights. Casting a model asks for that precision."""
    sizes: Counter[torch.dtype] = Counter()
    for version in {v for op in side.ops if not op.weight for v in op.reads if v.op.weight}:
        sizes[version.dtype] += version.length * version.dtype.is_floating_point
    return max(sizes, key=sizes.__getitem__, default=torch.float64)


def _stray_cast_in_trace(op: Op) -> Node | None:
    """Finds a cast inside a traced kernel to a lower precision than all of the kernel's inputs and outputs."""
    min_bits = min((bits(ref.dtype) for ref in (*op.inputs, *op.outputs)), default=64)
    nodes = op.trace.nodes if op.trace else ()
    return next((n for n in nodes if n.casts and n.dtype and n.literal is None and bits(n.dtype) < min_bits), None)


def _16_bit_step_in_launch(op: Op, case: Case, index: int) -> Node | None:
    """Finds the first 16-bit step in a Triton launch, if such steps cause most of a large error.

    Matmul operands and tables are exempt. If the launch's result is itself 16-bit, only arithmetic that is
    then upcast counts, as into an accumulator.
    """
    wide = bits(torch.float32)
    if not isinstance(op.kernel, TritonLaunch):
        return None
    nodes = op.kernel.trace.nodes
    if any(bits(ref.dtype) < wide for ref in op.outputs):
        nodes = [node for node in nodes if node in op.kernel.trace.upcast_nodes and not node.casts]
        min_error = NARROW_STEP_RATIO_16_BITS * case.stability[index].final_rounding_error
    else:
        min_error = NARROW_STEP_RATIO_32_BITS * 2.0**-wide * case.evidence.result_rms(index)
    if not nodes or norm_of(case.evidence.errors[index]).rms < min_error:
        return None
    roles = case.stability[index].dataflow.roles
    narrow = [n for n in nodes if n.dtype and bits(n.dtype) < wide and not (roles[n].operand or roles[n].table)]
    is_fixed = narrow and case.stability[index].is_fixed_by_widening({roles[node] for node in narrow}.__contains__)
    return narrow[0] if is_fixed else None


def _is_shared_float8(evidence: Evidence, side: Side, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` is a float8 that the other side uses too, which makes it the point of the test."""
    others = (op for other, ops in zip(evidence.sides, evidence.ops, strict=True) if other is not side for op in ops)
    return dtype.itemsize == 1 and any(ref.dtype == dtype for op in others for ref in op.outputs)


def _find_narrow_constant(side: Side, evidence: Evidence, test_code: Collection[CodeType]) -> Op | None:
    """Finds a constant or a table in a lower precision than the side's inputs and result, if no cast asks for it."""
    inputs = evidence.inputs
    own = [op for op in in_order(side.ops) if op not in inputs]
    shared = {version.op for op in own for version in op.reads if version.op in inputs}
    # If the sides share nothing, this side's inputs are its random or pre-existing tensors. Literals are constants.
    drawn = {op for op in own if op.kind is Kind.DATA and (op.kernel or op.weight or not op.code)}
    given = [bits(ref.dtype) for op in shared or drawn for ref in op.outputs if ref.inexact]
    if any(map(is_downcast, own)) or (shared and not given):
        return None
    min_bits = min([*given, _result_bits(side, test_code) if given else bits(side.working_dtype)])
    narrow = (op for op in own if op.outputs and bits(op.outputs[0].dtype) < min_bits)
    return next((op for op in narrow if _may_be_rounded(op, evidence) or evidence.checker.check(op).has_error), None)


def _may_be_rounded(op: Op, evidence: Evidence) -> bool:
    """Returns whether `op` is data whose values look rounded to their dtype, unlike 2 or 0.25."""
    return evidence.kind(op) is Kind.DATA and any(looks_rounded(ref.version.real) for ref in op.outputs if ref.version)


def _find_narrow_buffer(side: Side, other: Side, evidence: Evidence, test_code: Collection[CodeType]) -> Op | None:
    """Finds an opaque kernel's output in a precision that neither its side's result nor the other side ever has."""
    coarsest = min((bits(ref.dtype) for op in other.ops for ref in op.outputs), default=64)
    min_bits = min(coarsest, bits(dtype_before_final_casts(side, test_code)))
    own = side.ops.difference(other.ops, evidence.inputs)
    opaque_ops = (op for op in in_order(own) if evidence.kind(op) is Kind.OPAQUE)
    return next((op for op in opaque_ops if any(bits(ref.dtype) < min_bits for ref in op.outputs)), None)


def _result_bits(side: Side, test_code: Collection[CodeType]) -> int:
    """Returns the precision that the code under test returned, in bits. The test's own upcasts add none."""
    *_, given = _final_moves(side, test_code)
    return min(bits(side.ref.dtype), bits(given))


def dtype_before_final_casts(side: Side, test_code: Collection[CodeType]) -> torch.dtype:
    """Returns the narrowest dtype that the result has had since the code under test returned it."""
    return min(_final_moves(side, test_code), key=bits)


def _final_moves(side: Side, test_code: Collection[CodeType]) -> Iterator[torch.dtype]:
    """Yields the operand's dtype, then its dtype before each of the test's own moves and casts, latest first."""
    yield side.ref.dtype
    version = side.ref.version
    # A step with no code stands for a round trip through numpy or Python.
    while version and version.op.traits.moves and version.op.code in (None, *test_code) and version.op.reads:
        version = version.op.reads[-1]
        yield version.dtype
