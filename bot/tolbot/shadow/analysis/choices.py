"""Follows tokens, indices and codes back to the operators that chose them: a ranking, or a rounding."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from tolbot.shadow.tape.exported_integers import offsets_of
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order, map_arguments
from tolbot.shadow.tape.trace import TraceOptions
from tolbot.tensors.integers import is_discrete

_RANKINGS = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
# They rearrange values, as the operators whose traits say `moves` do.
_REARRANGING = {"index_put", "index_copy", "scatter", "masked_scatter", "masked_select", "take", "embedding"}
_INDEX_ARGUMENTS = "index", "indices", "mask"
# The label of an element of an operator's nth operand is its offset plus n times this.
_LABEL_STEP = 1 << 40


class Elements(NamedTuple):
    """Some elements of a version, each with its place in a list that the caller keeps."""

    version: Version
    places: torch.Tensor
    offsets: torch.Tensor

    def where(self, mask: torch.Tensor) -> "Elements":
        return Elements(self.version, self.places[mask], self.offsets[mask])

    @property
    def real(self) -> torch.Tensor:
        return values_at(self.version, self.offsets)


def values_at(version: Version, offsets: torch.Tensor) -> torch.Tensor:
    """Returns real values in float64. Float8 is indexed by its bits, since not every release of torch can index it."""
    flat = version.real
    return (flat.view(torch.uint8)[offsets].view(flat.dtype) if flat.itemsize == 1 else flat[offsets]).double()


def is_ranking(op: Op) -> bool:
    """Returns whether the operator gives indices by the order of floating-point values."""
    return op.kind is Kind.COMPUTED and op.name in _RANKINGS and source_of(op).inexact and not op.outputs[-1].inexact


def is_rounding(op: Op) -> bool:
    """Returns whether the operator turns floating-point values into codes."""
    if op.kind is not Kind.COMPUTED or not op.outputs:
        return False
    if op.name in _ROUNDINGS:
        return source_of(op).inexact and not op.arguments.get("decimals")
    if not (op.traits.casts and op.inputs and is_discrete(op.outputs[0].dtype)):
        return False
    source = source_of(op)
    is_wide = source.dtype.is_floating_point and not is_discrete(source.dtype)
    return is_wide and (op.outputs[0].inexact or bool(source.real.frac().any()))


def source_of(op: Op) -> Ref:
    """Returns the operator's main operand, as it was before any write in place."""
    ref: Ref = op.arguments["src" if "src" in op.arguments else "self"]
    return _before_writing(op, ref)


def holds_codes(ref: Ref) -> bool:
    """Returns whether a tensor holds integers or float8 values, perhaps after a cast such as `.float()`."""
    version = ref.version
    while version and not is_discrete(version.dtype) and version.op.traits.moves and version.op.reads:
        version = version.op.reads[-1 if version.op.traits.casts else 0]
    return version is not None and is_discrete(version.dtype)


def choices_behind(starts: Iterable[Elements], count: int) -> list[Elements]:
    """Returns elements of the results of rankings and roundings: one for each of `count` places that leads to one.

    Of several operands, one with the same value is followed first, as in `token * unfinished + pad * finished`.
    """
    pending, found = list(starts), list[Elements]()
    chooses, leading = cache(lambda op: is_ranking(op) or is_rounding(op)), set[Op]()
    for op in in_order(ancestors(each.version for each in pending)):
        if chooses(op) or (_can_follow(op) and any(version.op in leading for version in op.reads)):
            leading.add(op)
    is_open = torch.ones(count, dtype=torch.bool)
    while pending:
        elements = pending.pop()
        elements, op = elements.where(is_open[elements.places]), elements.version.op
        if not len(elements.places) or op not in leading:
            continue
        written = places_in(_output(elements), elements.offsets) >= 0
        if elements.version.before:
            pending.append(elements.where(~written)._replace(version=elements.version.before))
        elements = elements.where(written)
        if not chooses(op):
            before = [(each, each.real == _at_places(elements, each.places)) for each in operands_of(elements)]
            pending += [each.where(~same) for each, same in before] + [each.where(same) for each, same in before]
        elif len(elements.places) and elements.version is op.outputs[-1].version:
            is_open[elements.places] = False
            found.append(elements)
    return found


def operands_of(elements: Elements) -> Iterator[Elements]:
    """Yields, for each operand of their operator, the elements that these come from. An index comes before a table."""
    op, output = elements.version.op, _output(elements)
    at = places_in(output, elements.offsets)

    def taken(ref: Ref, offsets: torch.Tensor) -> Elements:
        assert ref.version
        return Elements(ref.version, elements.places, offsets.reshape(-1)[at])

    if op.traits.pointwise or "softmax" in op.name:
        for name, ref in op.arguments.items():
            is_target = ref in op.written and (name != "self" or op.traits.casts) if isinstance(ref, Ref) else True
            if not is_target and ref.dtype is not torch.bool and (ref := _before_writing(op, ref)).version:
                yield taken(ref, offsets_of(ref).expand(output.size))
    elif op.name == "sort":
        if output is op.outputs[0]:
            source = source_of(op)
            yield taken(source, offsets_of(source).gather(op.arguments.get("dim", -1), op.outputs[1].real))
    else:
        for name in _INDEX_ARGUMENTS[:2]:
            given = op.arguments.get(name)
            for index in given if isinstance(given, list) else [given]:
                if isinstance(index, Ref) and index.size == output.size and index.dtype is not torch.bool:
                    yield taken(index, offsets_of(index))
        labels, sources = _run_on_labels(op)
        for number, source in enumerate(sources, 1):
            each = taken(source, labels - number * _LABEL_STEP)
            yield each.where((each.offsets >= 0) & (each.offsets < each.version.length))


def places_in(ref: Ref, offsets: torch.Tensor) -> torch.Tensor:
    """Returns the flat index in a tensor of each of these offsets in its storage, or -1 for one outside it."""
    assert ref.version
    own = offsets_of(ref).reshape(-1)
    return torch.full((ref.version.length,), -1).index_copy_(0, own, torch.arange(len(own)))[offsets]


def rows_of(chosen: Elements) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the offsets of the values that a ranking or rounding chooses among, a row for each choice that it makes.

    It also returns the row of each of these elements of its result. A rounding's rows have one value.
    """
    op = chosen.version.op
    offsets, result = offsets_of(source_of(op)), op.outputs[-1]
    at = places_in(result, chosen.offsets)
    if not is_ranking(op):
        return offsets.expand(result.size).reshape(-1, 1), at
    dim = op.arguments.get("dim", None if op.name.startswith("arg") else -1)
    if dim is None or not offsets.ndim:
        return offsets.reshape(1, -1), at
    rows = offsets.movedim(dim, -1)
    numbers = torch.arange(rows[..., 0].numel()).view(rows.shape[:-1]).unsqueeze(dim)
    numbers = numbers.expand(result.size) if len(result.size) == offsets.ndim else numbers
    return rows.reshape(-1, rows.shape[-1]), numbers.reshape(-1)[at]


def _output(elements: Elements) -> Ref:
    return next(ref for ref in elements.version.op.outputs if ref.version is elements.version)


def _at_places(elements: Elements, places: torch.Tensor) -> torch.Tensor:
    """Returns the real values of those elements that have these places. Places are always in ascending order."""
    return elements.real[torch.searchsorted(elements.places, places)]


def _can_follow(op: Op) -> bool:
    rearranges = op.traits.moves or op.name in _REARRANGING or op.name == "sort"
    return op.kind is Kind.COMPUTED and not op.trace and (rearranges or op.traits.pointwise) and bool(op.outputs)


def _before_writing(op: Op, ref: Ref) -> Ref:
    if ref.version and ref.version.op is op:
        return Ref(ref.version.before, ref.dtype, ref.size, ref.stride, ref.offset)
    return ref


def _run_on_labels(op: Op) -> tuple[torch.Tensor, list[Ref]]:
    """Runs an operator that rearranges values on labels instead. Returns its result, and the labelled operands."""
    sources: list[Ref] = []

    def label(name: str, value: Any) -> Any:
        if not isinstance(value, Ref):
            return value
        if name in _INDEX_ARGUMENTS:
            return value.real
        if not (value := _before_writing(op, value)).version:
            return torch.zeros(value.size, dtype=torch.int64)
        sources.append(value)
        return offsets_of(value) + len(sources) * _LABEL_STEP

    assert op.kernel
    result = op.kernel.in_float64(map_arguments(label, op.arguments), TraceOptions())[0]
    assert result is not None
    return result, sources
