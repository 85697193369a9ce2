"""Looks a sample of each step's float64 values up among all the values that the other side computes.

The samples are sorted once. The other side's values pass by them in batches and are not kept, so a large model fits.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tolbot.numerics.thresholds import EXTREME_SCALAR
from tolbot.shadow.analysis.execute import Intercept
from tolbot.shadow.locating.inner_values import InnerValues
from tolbot.shadow.locating.side_runs import SideRuns
from tolbot.shadow.locating.steps import Step
from tolbot.shadow.tape.ops import Op
from tolbot.shadow.tape.trace import TraceOptions

# In elements: the samples of all steps together, the least for one step, and the other side's values sorted at once.
_SAMPLES, _MIN_SAMPLE, _BATCH = 1 << 21, 64, 1 << 20
# Sorting and searching hold a sample several times over, and saved values take a third of the memory.
_COPIES_OF_A_SAMPLE = 24
# Larger data, such as a weight, is left out.
_MAX_DATA = 1 << 16
_MIN_DISTINCT = 3
# Roughly the share of values that may match by accident.
_ACCIDENTS = 0.002


class Match(NamedTuple):
    """What the other side has of one step's values, leaving out zeros, ones and masks' values."""

    share: float
    # The other side computes them all, and they are too varied to match by accident.
    is_telling: bool
    # A mask of the elements that it lacks, if the sample is the step's whole result.
    lacking: torch.Tensor | None


class Samples:
    """The sampled values of one side's steps, and which of them the other side has."""

    def __init__(self, side: SideRuns, least: float, most: float) -> None:
        """Chooses `rtol` between `least` and `most`, so that few values match by accident.

        Two values are one if they differ by `rtol` of their size plus a tenth of their step's largest.
        """
        self._side = side
        # The other side's values that wait to be looked up: those that it only moves, and those that it computes.
        self._batches: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        self._batched, self._elements = 0, 1
        self._shapes: dict[Step, torch.Size] = {}
        parts = self._draw(None)
        self.rtol = max(least, min(most, _ACCIDENTS / self._elements))
        self._lengths = {step: len(part) for step, part in parts.items()}
        self._values = torch.cat([torch.empty(0), *parts.values()])
        self._counted = _is_telling(self._values)
        self._found, self._computed = torch.zeros_like(self._counted), torch.zeros_like(self._counted)
        sizes = self._values.abs().where(self._counted, 0)
        # Small elements may have come from a cancellation.
        for own in sizes.split([*self._lengths.values()]) if parts else ():
            own += 0.1 * own.max()
        self._slack = sizes.mul_(self.rtol)
        sought = self._counted.nonzero().flatten()
        self._sought = sought[self._values[sought].argsort()]

    def _draw(self, intercept: Intercept | None) -> dict[Step, torch.Tensor]:
        """Runs the side, and returns the same elements of each step on every call."""
        total = min(_SAMPLES, int(self._side.spare_elements / _COPIES_OF_A_SAMPLE))
        most = max(total // len(self._side.graph.steps), _MIN_SAMPLE)
        parts: dict[Step, list[torch.Tensor]] = defaultdict(list)
        generator = torch.Generator().manual_seed(0)

        def note(step: Step, value: torch.Tensor) -> None:
            if not _is_wanted(step, value):
                return
            flat = _flat(value)
            if not step.parents:  # The side's own data is no difference, even if the other side never reads it.
                self._batches[0].extend([] if step.node or intercept else [flat.clone()])
                return
            self._elements += len(flat)
            if len(flat) > most:
                flat = flat[torch.randint(len(flat), (most,), generator=generator, device="cpu")]
            elif step not in parts and not value.is_complex():
                self._shapes[step] = value.shape
            parts[step].append(flat.clone())

        self._side.watch(note, intercept)
        return {step: torch.cat(own) for step, own in parts.items()}

    def look_among(self, other: SideRuns, to_open: Collection[Op]) -> None:
        """Marks the values that the other side has: as results of its steps, or inside the operators `to_open`."""

        def note(step: Step, value: torch.Tensor) -> None:
            if _is_wanted(step, value):
                self._offer(value, step.computes or step.is_kernel_result)

        def opening(op: Op, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
            assert op.kernel
            if op not in to_open or op.trace or op.traits.correctly_rounded or not op.is_arithmetic:
                return op.kernel.in_float64(arguments, inside)
            with InnerValues() as inner:
                results = op.kernel.in_float64(arguments, inside)
            for value in inner.values:
                self._offer(value, computed=True)
            return results

        other.watch(note, opening)
        self._look_up()

    def ignore_changes(self, intercept: Intercept) -> None:
        """Stops counting the elements that come out differently under an edit."""
        changed = torch.cat(list(self._draw(intercept).values())).sub_(self._values).abs_()
        self._counted &= changed <= self._slack

    def matches(self) -> dict[Step, Match]:
        """Returns the match of each step that has any value to look up."""
        matches = {}
        columns = (self._values, self._counted, self._found, self._computed)
        own = zip(self._lengths, *(column.split([*self._lengths.values()]) for column in columns), strict=False)
        for step, values, counted, found, computed in own if self._lengths else ():
            if not (total := int(counted.sum())):
                continue
            lacking = counted & ~found
            share, shape = 1 - int(lacking.sum()) / total, self._shapes.get(step)
            is_telling = share == 1 and bool(computed[counted].all()) and _is_varied(values[counted])
            mask = lacking[: shape.numel()].view(shape) if share < 1 and shape is not None else None
            matches[step] = Match(share, is_telling, mask)
        return matches

    def _offer(self, value: torch.Tensor, computed: bool) -> None:
        for piece in _flat(value).split(_BATCH):
            self._batches[computed].append(piece.clone())
            self._batched += len(piece)
            if self._batched >= _BATCH:
                self._look_up()

    def _look_up(self) -> None:
        values, slack = self._values[self._sought], self._slack[self._sought]
        for batch in self._batches:
            known = torch.cat([torch.empty(0), *batch])
            known = torch.cat([known[_is_telling(known)].sort().values, torch.tensor([torch.inf])])
            found = known[torch.searchsorted(known, values - slack)] <= values + slack
            self._found[self._sought[found]] = True
            batch.clear()
        self._computed[self._sought[found]] = True
        self._sought, self._batched = self._sought[~found], 0


def _is_wanted(step: Step, value: torch.Tensor) -> bool:
    return value.numel() > 0 and (step.computes or step.is_kernel_result or value.numel() <= _MAX_DATA)


def _flat(value: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).reshape(-1).double()


def _is_varied(values: torch.Tensor) -> bool:
    """Returns whether the values are more than one repeated number, and more than counts such as a batch's size."""
    distinct = values[:4096].unique()
    return len(distinct) >= min(len(values), _MIN_DISTINCT) and bool(distinct.frac().any())


def _is_telling(values: torch.Tensor) -> torch.Tensor:
    """Returns a mask of the values other than zeros, ones and masks' values, which any program has."""
    sizes = values.abs()
    return (sizes != 0) & (sizes != 1) & (sizes < EXTREME_SCALAR)
