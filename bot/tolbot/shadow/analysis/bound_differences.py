"""Follows a bound's error metric back along the tape, to the two tensors whose difference it measures."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tolbot.shadow.analysis.execute import Buffers, execute, real_value
from tolbot.shadow.tape.imported_values import Value
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, descendants, in_order
from tolbot.tensors.conversion import as_tensor
from tolbot.tensors.dtypes import widened
from tolbot.tensors.internals.modes import unobserved

_MAGNITUDES = re.compile(r"abs|(linalg_vector_)?norm|std|var")
_DISTANCES = re.compile(r"dist|mse_loss|smooth_l1_loss|huber_loss")
_SUMS = re.compile(r"(nan)?(sum|mean)|dot")
_EXTREMES = re.compile(r"a?max|a?min|maximum|minimum|(nan)?median|sort|topk|kthvalue")
_PASSES_ON = re.compile(
    r"sqrt|neg|log10|log|clamp(_min|_max)?|relu|nan_to_num|where|masked_fill|masked_select|lerp|add"
)
_SELECTS = re.compile(r"where|masked_(fill|select)|index(_select)?|gather|tri[lu]")
# One value, or the single numbers of a loop.
Operand = Value | list[Value]


def values_in(operand: Operand) -> torch.Tensor:
    """Returns an operand's real values as one upcast tensor on the CPU."""
    if isinstance(operand, list):
        return torch.cat([values_in(number).reshape(1) for number in operand])
    return widened(operand.real if isinstance(operand, Ref) else as_tensor(operand).cpu())


def is_a_number(operand: Operand) -> bool:
    shape = operand.size if isinstance(operand, Ref) else getattr(operand, "shape", ())
    return not isinstance(operand, list) and not shape


class Adjustment(NamedTuple):
    """A term that is subtracted from a difference's magnitude, or divides it, before the comparison with the limit."""

    divides: bool
    by: Operand


@dataclass(frozen=True, eq=False)
class Difference:
    """Two operands whose difference a check measures."""

    left: Operand
    right: Operand
    # The outermost comes first.
    adjustments: tuple[Adjustment, ...] = ()
    # The operator that computes it, if torch did. Otherwise `place` has the file and the line.
    op: Op | None = None
    place: tuple[str, int] | None = None
    # It is summed with its signs, so the metric may be zero although the operands differ.
    summed: bool = False
    # The metric is a similarity, such as a cosine, which multiplies the two instead of subtracting them.
    is_similarity: bool = False
    # It is sliced or masked on its way to the metric.
    selected: bool = False

    @property
    def values(self) -> list[torch.Tensor]:
        return [values_in(self.left), values_in(self.right)]

    @property
    def is_zero(self) -> bool:
        with unobserved():
            return bool(torch.eq(*self.values).all())

    @property
    def key(self) -> object:
        """Returns a key that is equal for two differences of the same tensors."""
        return tuple((v.version, v.geometry) if isinstance(v, Ref) else id(v) for v in (self.left, self.right))


class _Path(NamedTuple):
    """What lies between the metric and the operator being visited."""

    # The operator that takes the magnitude.
    magnitude: Op | None = None
    reduced: bool = False
    summed: bool = False
    selected: bool = False
    # Under a logarithm, the error may be the divisor.
    logarithm: bool = False
    adjustments: tuple[Adjustment, ...] = ()


def differences_behind(metric: Ref, is_test_code: Callable[[Op], bool], *, signed: bool = False) -> list[Difference]:
    """Returns the differences that a metric measures. With `signed`, the metric may itself be a difference.

    A subtraction counts if it is in test code, or in the function that also takes its magnitude. Any other is part of
    computing a result.
    """
    seen: set[Op] = set()

    def follow(value: object, path: _Path) -> Iterator[Difference]:
        op = value.version.op if isinstance(value, Ref) and value.inexact and value.version else None
        if op is None or op.kind is not Kind.COMPUTED or op in seen:
            return
        seen.add(op)
        if isinstance(value, Ref) and math.prod(value.size) < math.prod(op.outputs[0].size):
            path = path._replace(selected=True)
        operands = [_as_read(op, op.arguments.get(name)) for name in _operand_names(op)]
        subtracts = op.name in ("sub", "rsub") or (op.name == "add" and op.arguments.get("alpha") == -1)
        if _DISTANCES.fullmatch(op.name):
            yield from _differences_at(op, operands, path)
        elif subtracts and path.magnitude:
            if is_test_code(op) or op.code is path.magnitude.code:
                yield from _differences_at(op, operands, path)
        elif subtracts and path.reduced and not _is_an_allowance(operands[1]):
            yield from _differences_at(op, operands, path) if is_test_code(op) else ()
        elif subtracts:
            rest = path._replace(reduced=False)
            less = rest._replace(adjustments=(*path.adjustments, Adjustment(False, _times_alpha(op, operands[1]))))
            inner = list(follow(operands[0], less)) or list(follow(operands[1], rest))
            yield from inner or (_differences_at(op, operands, path) if path.reduced and is_test_code(op) else ())
        elif factors := _dot_product_factors(op, path):
            yield Difference(*factors, op=op, is_similarity=True)
        elif op.name == "div":
            yield from follow(
                operands[0], path._replace(adjustments=(*path.adjustments, Adjustment(True, operands[1])))
            )
            yield from follow(operands[1], path) if path.logarithm else ()
        elif onward := _path_through(op, path):
            for ref in op.inputs:
                yield from follow(_as_read(op, ref), onward)

    found = list(follow(metric, _Path(reduced=signed)))
    behind = (
        ancestors(version for difference in found[1:] if difference.op for version in difference.op.reads)
        if found[1:]
        else set()
    )
    return [difference for difference in found if difference.op not in behind]


def metric_without(metric: Ref, differences: list[Difference]) -> torch.Tensor:
    """Returns what the metric would be if the operands of each difference were equal."""
    zeroed = {difference.op for difference in differences if difference.op and not difference.is_similarity}
    values: Buffers = {}
    for left, right in ((difference.left, difference.right) for difference in differences if difference.is_similarity):
        assert isinstance(left, Ref) and isinstance(right, Ref) and left.version
        left.view(values.setdefault(left.version, real_value(left.version))).copy_(right.real)
    replaced = {version.op for version in values}

    def value_of(version: Version) -> torch.Tensor:
        return values[version] if version in values else real_value(version)

    for op in descendants(in_order(ancestors([metric.version], stop=zeroed | replaced)), zeroed | replaced):
        if op not in replaced:
            values |= (
                {v: torch.zeros_like(real_value(v)) for v in op.output_versions}
                if op in zeroed
                else execute(op, value_of)
            )
    assert metric.version
    return metric.view(value_of(metric.version))


def _path_through(op: Op, path: _Path) -> _Path | None:
    """Extends the path through an operator that an error may pass on its way to a metric. None for any other."""
    exponent = op.arguments.get("exponent") if op.name == "pow" else None
    squares = exponent == 2 or (
        op.name in ("mul", "dot") and len({ref.version for ref in op.inputs}) == 1 < len(op.inputs)
    )
    if squares or _MAGNITUDES.fullmatch(op.name):
        return path._replace(magnitude=op, summed=False)
    if _SUMS.fullmatch(op.name):
        return path._replace(reduced=True, summed=True)
    if _EXTREMES.fullmatch(op.name):
        return path._replace(reduced=True)
    if op.name == "add":
        return path._replace(magnitude=None, reduced=False)
    masks = op.name == "mul" and len(op.inputs) == 2 and all(ref.size for ref in op.inputs)
    path = path._replace(selected=path.selected or masks or _SELECTS.fullmatch(op.name) is not None)
    passes = op.traits.moves or op.name in ("mul", "reciprocal") or exponent == 0.5 or _PASSES_ON.fullmatch(op.name)
    return path._replace(logarithm=path.logarithm or op.name.startswith("log")) if passes else None


def _dot_product_factors(op: Op, path: _Path) -> tuple[Ref, Ref] | None:
    """Returns the two tensors of a dot product, before each was divided by its norm. None if it isn't one."""
    if path.magnitude or op.written or not (op.name == "dot" or (op.name == "mul" and path.summed)):
        return None
    factors = [_before_its_norm(ref) for ref in op.inputs]
    alike = len(factors) == 2 and factors[0].size == factors[1].size != () and 0 not in factors[0].stride
    return (factors[0], factors[1]) if alike and factors[0].version is not factors[1].version else None


def _before_its_norm(ref: Ref) -> Ref:
    op = ref.version and ref.version.op
    if op and op.name == "div" and len(op.inputs) == 2 and op.inputs[0].size == ref.size and not op.written:
        vector, norm = op.inputs
        if vector.version and vector.version.op in ancestors([norm.version], stop=[vector.version.op]):
            return vector
    return ref


def _is_an_allowance(value: object) -> bool:
    """Returns whether a value is a number, or a magnitude that is at most scaled and shifted, like `rtol * b.abs()`."""
    op = value.version.op if isinstance(value, Ref) and value.version and value.size else None
    if op is None or op.name in ("abs", "maximum"):
        return True
    return (op.name in ("mul", "add") or op.traits.moves) and all(map(_is_an_allowance, op.inputs))


def _differences_at(op: Op, operands: list[Value], path: _Path) -> Iterator[Difference]:
    """Yields the difference that an operator computes. `a / b - 1` is read as `a - b`, divided by `b`."""
    left, right = operands
    if not isinstance(left, Ref) or (op.name != "add" and op.arguments.get("alpha", 1) != 1):
        return
    source, adjustments = left.version and left.version.op, path.adjustments
    if source and source.name == "div" and right == 1 and not source.written and len(source.inputs) == 2:
        left, right = source.inputs
        adjustments = (*adjustments, Adjustment(True, right))
    if isinstance(right, Ref) or not left.size:
        yield Difference(
            left,
            right if isinstance(right, Ref) else right + 0.0,
            adjustments,
            op,
            summed=path.summed,
            selected=path.selected,
        )


def _operand_names(op: Op) -> tuple[str, str]:
    return "self", "target" if "target" in op.arguments else "other"


def _as_read(op: Op, value: object) -> Value:
    """Returns an argument as the operator read it. For one that it wrote to, the tape holds the new version."""
    if isinstance(value, Ref) and value.version and value.version.op is op:
        return replace(value, version=value.version.before)
    return replace(value, number=False) if isinstance(value, Ref) else value  # type: ignore[return-value]


def _times_alpha(op: Op, value: Value) -> Value:
    alpha = abs(op.arguments.get("alpha", 1))
    return value if alpha == 1 else (value.real if isinstance(value, Ref) else value) * alpha
