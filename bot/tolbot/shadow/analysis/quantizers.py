"""Treats a quantizer as one more rounding: the float64 run skips it, and the expected error gains half a step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tolbot.numerics.thresholds import MIN_FLOAT8_RANGE_USED, MIN_QUANTIZER_STEPS
from tolbot.shadow.analysis.execute import execute, real_value
from tolbot.shadow.analysis.op_check import OpCheck, OpChecker, OpStatus
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Traits, Version, descendants, in_order
from tolbot.shadow.tape.trace import TraceOptions

# The operators on integer codes that also make sense for the unrounded values that the codes stand for.
_ON_CODES = {"add", "sub", "mul", "div", "neg", "clamp", "sum", "mm", "bmm", "addmm", "_int_mm"}
_SCALINGS, _SHIFTS = {"mul", "div"}, {"add", "sub"}


class Quantizer(NamedTuple):
    """A `round` of scaled values, with the `clamp` that limits its codes, if there is one."""

    rounding: Op
    clamp: Op | None
    levels: float
    # The share of their range that its codes use, from the centre towards an end.
    range_used: float


@dataclass
class SkippedRounding:
    """The kernel that replaces a quantizer's `round` in the float64 run. It returns its input unchanged."""

    name: str
    bits: int
    range_used: float
    traits = Traits()
    trace = caveat = None

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        return [arguments["self"].clone()]

    def inner_ulps(self, op: Op, output: Ref) -> float:
        return 1.0


def quantizers(ops: list[Op]) -> list[Quantizer]:
    """Finds the quantizers among a side's own operators: scaled values that are rounded and limited to a range."""
    roundings = [op for op in ops if op.name == "round" and not op.arguments.get("decimals") and op.reads]
    readers: dict[Op, list[Op]] = {op: [] for op in ops}
    for op in ops if roundings else ():
        for version in op.reads:
            readers.get(version.op, []).append(op)
    return [found for op in roundings if (found := _quantizer(op, readers))]


def is_scaled_to_fit(cast: Op) -> bool:
    """Returns whether a cast to float8 is given values that were scaled to use its range."""
    codes = cast.outputs[0]
    *_, first = cast, *_before(cast)
    return (
        first.name in _SCALINGS
        and float(codes.real.float().abs().max()) >= torch.finfo(codes.dtype).max * MIN_FLOAT8_RANGE_USED
    )


def unquantized(side: Side, found: list[Quantizer], checker: OpChecker) -> Side | None:
    """Returns a copy of the side whose quantizers don't round in float64.

    It is None if the codes go on to something other than arithmetic, such as packing or a look-up.
    """
    changed = {op: quantizer for quantizer in found for op in (quantizer.rounding, quantizer.clamp) if op}
    copies: dict[Version, Version] = {}
    for op in descendants(in_order(side.ops), changed):
        op_check = checker.check(op)
        on_codes = any(_is_code(ref, copies) for ref in op.inputs)
        if op.kind is not Kind.COMPUTED or not op_check.runs or op_check.status is not OpStatus.SOUND:
            return None
        if on_codes and not (op.traits.moves or op.name in _ON_CODES):
            return None
        copy = _copy(op, copies, on_codes or _makes_codes(op))
        if op in changed:
            _treat_as_rounding(copy, changed[op], op is changed[op].rounding, checker)
    ref = _redirected(side.ref, copies)
    return replace(Side.of("", ref), text=side.text)


def _quantizer(rounding: Op, readers: dict[Op, list[Op]]) -> Quantizer | None:
    before, after = list(_before(rounding)), list(_after(rounding, readers))
    if not before or before[-1].name not in _SCALINGS:
        return None
    clamp = next((op for op in (*after, *before) if op.name == "clamp" and _range(op)), None)
    cast = next((op for op in after if op.outputs[0].dtype in (torch.int8, torch.uint8)), None)
    if clamp:
        low, high = clamp.arguments["min"], clamp.arguments["max"]
    elif cast:
        low, high = torch.iinfo(cast.outputs[0].dtype).min, torch.iinfo(cast.outputs[0].dtype).max
    else:
        return None
    codes = (clamp or cast or rounding).outputs[0].real.float()
    # A zero point is rounded too, but stands for many codes.
    if high - low < MIN_QUANTIZER_STEPS or not 1 < codes.numel() == math.prod(rounding.outputs[0].size):
        return None
    centre = 0 if low < 0 < high else float(codes.min())
    reach = max(float(codes.max() - centre) / (high - max(low, 0)), float(codes.min()) / low if low < 0 else 0.0)
    return Quantizer(rounding, clamp, high - low + 1, reach)


def _range(clamp: Op) -> float:
    low, high = clamp.arguments.get("min"), clamp.arguments.get("max")
    return high - low if isinstance(low, int | float) and isinstance(high, int | float) else 0


def _only_shifts(op: Op) -> bool:
    return op.traits.moves or op.name in _SHIFTS or op.name == "clamp"


def _before(op: Op) -> Iterator[Op]:
    """Yields the operators behind the largest operand, up to the first that does more than shift it."""
    while op.reads:
        op = max(op.reads, key=lambda version: version.length).op
        yield op
        if not _only_shifts(op):
            return


def _after(op: Op, readers: dict[Op, list[Op]]) -> Iterator[Op]:
    """Yields the chain of later operators that only shift, clamp or move the result."""
    while following := [reader for reader in readers[op] if _only_shifts(reader) and reader.outputs]:
        yield (op := following[0])


def _is_code(ref: Ref, copies: dict[Version, Version]) -> bool:
    return ref.version in copies and not ref.inexact and copies[ref.version].dtype.is_floating_point


def _makes_codes(op: Op) -> bool:
    """Returns whether the operator casts whole numbers to an integer dtype."""
    made = op.traits.casts and not op.outputs[0].inexact and op.outputs[0].dtype != torch.bool
    return made and not bool(op.inputs[-1].real.double().frac().any())


def _redirected(value: Any, copies: dict[Version, Version]) -> Any:
    """Returns an argument with its tensors redirected to the copied versions."""
    if isinstance(value, list):
        return [_redirected(item, copies) for item in value]
    if not isinstance(value, Ref) or value.version not in copies:
        return value
    version = copies[value.version]
    return replace(value, version=version, dtype=value.dtype if value.inexact else version.dtype)


def _copy(op: Op, copies: dict[Version, Version], as_floats: bool) -> Op:
    """Returns the same operator, reading the copies of its inputs. With `as_floats`, codes become float64."""
    copy = replace(op, reads=[copies.get(version, version) for version in op.reads])
    for version in filter(None, (ref.version for ref in op.outputs)):
        real = version.real.double() if as_floats and not version.dtype.is_floating_point else version.real
        copies[version] = Version.of(copy, real, version.before and copies.get(version.before, version.before))
    copy.arguments = {name: _redirected(value, copies) for name, value in op.arguments.items()}
    copy.written, copy.returned = _redirected(op.written, copies), _redirected(op.returned, copies)
    if as_floats and not op.outputs[0].inexact and "dtype" in copy.arguments:
        copy.arguments["dtype"] = torch.float64
    if as_floats and op.name == "_int_mm":
        copy.kernel = _CodeMatmul(torch.ops.aten.mm.default, copy.arguments)
    return copy


class _CodeMatmul(AtenKernel):
    """A matmul of codes in float64, where one operand may have been quantized beforehand."""

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        return [arguments["self"].double() @ arguments["mat2"].double()]


def _treat_as_rounding(op: Op, quantizer: Quantizer, rounds: bool, checker: OpChecker) -> None:
    """Makes a quantizer's `round` or `clamp` count as rounding error.

    The `round` is skipped. The `clamp` widens by half a step, since a value that near the range is rounded into it, and
    not clipped.
    """
    assert op.kernel
    if rounds:
        op.kernel = SkippedRounding(op.kernel.name, math.ceil(math.log2(quantizer.levels)), quantizer.range_used)
    else:
        op.arguments |= {"min": op.arguments["min"] - 0.5001, "max": op.arguments["max"] + 0.5001}
    ref = op.outputs[0]
    assert ref.version
    residual = ref.real.double() - ref.view(execute(op, real_value)[ref.version])
    checker.budget.spend(residual.numel() * 2)
    internal_errors = {ref: torch.tensor(12**-0.5).expand(ref.size)} if rounds else {}
    checker.assume(op, OpCheck(residuals={ref: residual.bfloat16()}, internal_errors=internal_errors, has_error=True))
