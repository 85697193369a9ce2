"""The small edits that are tried on a side. Each is made at every run of its operation, but for a cached step's."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch

from tolbot.shadow.locating.samples import Match
from tolbot.shadow.locating.side_runs import Change
from tolbot.shadow.locating.steps import Step, by_site
from tolbot.shadow.tape.ops import Op

# One layer may have a constant of its own. A number with more values than this is a counter or a position.
_MAX_VALUES_OF_A_CONSTANT = 3


class EditKind(IntEnum):
    """What an edit changes, in the order in which the kinds are tried."""

    CONSTANT = 0
    OPERATOR = 1
    OFFSET = 2
    MASK = 3
    OMISSION = 4
    FACTOR = 5


class Edit(NamedTuple):
    """An edit to some steps. For a constant or a factor, `change` takes the new number as its first argument."""

    kind: EditKind
    steps: Sequence[Step]
    change: Callable[..., Any]
    # The code that it replaces, and its replacement. For a constant or a factor, `number` is what it is now.
    old: str = ""
    new: str = ""
    number: float | None = None

    def with_number(self, number: float) -> Change:
        return partial(self.change, number)

    @property
    def guesses(self) -> tuple[float, ...]:
        """Returns the numbers to try before one is fitted."""
        if self.kind is not EditKind.CONSTANT or self.number is None:
            return ()
        if isinstance(self.number, int):
            return (not self.number,) if isinstance(self.number, bool) else (self.number - 1, self.number + 1)
        return (0.0, -self.number) if self.number else (-math.inf, 1.0)


def _applying(function: Callable[..., Any], *positions: int) -> Change:
    return lambda step, compute, operands: function(*(torch.as_tensor(operands[at]) for at in positions))


def _reduced_by(exponent: int) -> Change:
    def change(step: Step, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
        result = compute(*operands)
        return result * (operands[0].numel() / result.numel()) ** exponent

    return change


_UNARY = ("exp", "exp2"), ("log", "log2"), ("log", "log1p"), ("sqrt", "rsqrt"), ("sin", "cos"), ("sigmoid", "tanh")
_BINARY = ("add", "sub"), ("mul", "div"), ("maximum", "minimum"), ("lt", "le"), ("gt", "ge")
# For each operator: those that are easily mistaken for it.
_RIVALS: dict[str, list[tuple[str, Change]]] = defaultdict(list)
for _pairs, _positions in ((_UNARY, (0,)), (_BINARY, (0, 1))):
    for _old, _new in (*_pairs, *(pair[::-1] for pair in _pairs)):
        _RIVALS[_old].append((_new, _applying(getattr(torch, _new), *_positions)))
for _old in ("sub", "div"):
    _RIVALS[_old].append((f"{_old} with swapped operands", _applying(getattr(torch, _old), 1, 0)))
_RIVALS["sum"], _RIVALS["mean"] = [("mean", _reduced_by(-1))], [("sum", _reduced_by(1))]


def edits_of(steps: Sequence[Step], others: Sequence[Step], matches: Mapping[Step, Match]) -> list[Edit]:
    """Returns the edits to these steps that a change to the source could make. `others` are the other side's."""
    gradients: dict[Op, list[Step]] = defaultdict(list)
    for step in steps:
        gradients[step.op.forward or step.op].append(step)
    with_gradients = {op: own for op, own in gradients.items() if any(step.op.forward for step in own)}
    return [edit for edit in _all_edits(steps, others, matches) if _suits_autograd(edit, with_gradients)]


def _suits_autograd(edit: Edit, calls: Mapping[Op, Sequence[Step]]) -> bool:
    """Returns whether an edit changes an operator and its built-in gradient alike. `calls` has the steps of both."""
    touched, edited = calls.keys() & {step.op.forward or step.op for step in edit.steps}, set(edit.steps)
    if touched and edit.kind is not EditKind.CONSTANT:
        return False
    # The gradient of a power has numbers that follow from the exponent.
    is_argument = all(op.name != "pow" and edit.number in op.arguments.values() for op in touched)
    return is_argument and all(s in edited for op in touched for s in calls[op] if edit.number in s.numbers.values())


def _all_edits(steps: Sequence[Step], others: Sequence[Step], matches: Mapping[Step, Match]) -> Iterator[Edit]:
    lacking = {step: match.lacking for step, match in matches.items() if match.share and match.lacking is not None}
    sites = by_site([step for step in steps if step.place and not step.is_kernel_result])
    yield from _constants(sites)
    lengths = {step.op.outputs[0].size[0] for step in others if step.counts and not step.node}
    for runs in sites:
        first = runs[0]
        yield from _offsets(runs, lengths) if first.counts else ()
        if masks := {step: lacking[step] for step in runs if step in lacking}:
            for fill in (0.0, -math.inf):
                yield Edit(EditKind.MASK, list(masks), partial(_masked, masks, fill), "no mask", f"mask to {fill:g}")
        if first.node and first.name == "where":
            for wider, name in ((True, "wider"), (False, "narrower")):
                yield Edit(
                    EditKind.MASK,
                    runs,
                    partial(_with_mask_resized, wider),
                    "mask",
                    f"mask one element {name}",
                )
        if not first.computes:
            continue
        operands = len(first.node.operands if first.node else first.op.arguments)
        # A rival would lose an argument such as `alpha`.
        for name, change in _RIVALS.get(first.name, ()) if operands <= 2 or first.name in ("sum", "mean") else ():
            yield Edit(EditKind.OPERATOR, runs, change, first.name, name)
        for at in range(2 if first.name in ("add", "mul", "maximum", "minimum") else 1):
            if at not in first.numbers:
                yield Edit(EditKind.OMISSION, runs, partial(_omitted, at), first.name)
        yield Edit(EditKind.FACTOR, runs, _scaled, first.name, number=1.0)


def _constants(sites: list[list[Step]]) -> Iterator[Edit]:
    """Yields edits to each number: at one operation, on its whole line, and wherever the side uses it."""
    groups: dict[object, dict[Step, int]] = defaultdict(dict)
    for runs in sites:
        for at in {at for step in runs for at in step.numbers}:
            uses = [step for step in runs if at in step.numbers]
            if len({step.numbers[at] for step in uses}) <= _MAX_VALUES_OF_A_CONSTANT:
                for step in uses:
                    number = step.numbers[at]
                    for scope in ((step.site, at), step.place, None):
                        groups[scope, number, type(number)][step] = at
    for positions in {frozenset(group.items()): group for group in groups.values()}.values():
        step, at = next(iter(positions.items()))
        yield Edit(EditKind.CONSTANT, list(positions), partial(_with_number, positions), number=step.numbers[at])


def _offsets(runs: Sequence[Step], lengths: Collection[int]) -> Iterator[Edit]:
    """Yields edits that shift positions: by one, or so that they end as one of the other side's `lengths` does."""
    shifts = [(runs, 1), (runs, -1)]
    if not runs[0].node:  # As a cached step's positions must.
        own = runs[-1].op.outputs[0].size[0]
        shifts += [(runs[-1:], length - own) for length in sorted(lengths) if length > own]
    for steps, shift in shifts:
        new = f"positions {'+' if shift > 0 else '-'} {abs(shift)}"
        yield Edit(EditKind.OFFSET, steps, partial(_shifted, shift), "positions", new)


def _shifted(shift: int, step: Step, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return compute(*operands) + shift


def _with_number(
    positions: Mapping[Step, int], number: float, step: Step, compute: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    changed, at = list(operands), positions[step]
    changed[at] = torch.full_like(operands[at], number) if isinstance(operands[at], torch.Tensor) else number
    return compute(*changed)


def _scaled(factor: float, step: Step, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return compute(*operands) * factor


def _omitted(kept: int, step: Step, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
    result = compute(*operands)
    return operands[kept].expand_as(result).to(result.dtype)


def _masked(
    masks: Mapping[Step, torch.Tensor], fill: float, step: Step, compute: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    return compute(*operands).masked_fill(masks[step], fill)


def _with_mask_resized(wider: bool, step: Step, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Moves the edge of a `where`'s mask by one, as `>=` in place of `>` would. A kernel's integers are no steps."""
    mask = operands[0].bool() == wider
    grown = mask.clone()
    for axis in range(max(mask.ndim - 2, 0), mask.ndim):
        length = mask.shape[axis] - 1
        for start in (0, 1):
            grown.narrow(axis, start, length).logical_or_(mask.narrow(axis, 1 - start, length))
    return compute(grown if wider else ~grown, *operands[1:])
