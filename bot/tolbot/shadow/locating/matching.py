"""Finds the steps of one side whose float64 values the other side lacks, and that nothing later clears."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.locating.samples import Match, Samples
from tolbot.shadow.locating.side_runs import UNSUITED, SideRuns
from tolbot.shadow.locating.steps import Step, ancestry

_MOST_HARMLESS_DIFFERENCES = 12
# These pass on a few of their operands' elements, and so say nothing of the others.
_SELECTING = {"amax", "amin", "max", "min", "maximum", "minimum", "clip", "clamp"}


class Matching:
    """Which of one side's steps agree with the other side, and which differ."""

    def __init__(self, side: SideRuns, other: SideRuns, samples: Samples, same_model: bool) -> None:
        self._side, self._rtol = side, samples.rtol
        # A later normalization may all but undo a difference, so nothing clears a step that both sides run.
        self._in_both = {step.site for step in other.steps} if same_model else set()
        shared = {(step.place, step.name) for step in side.steps}
        samples.look_among(other, {step.op for step in other.graph.steps if (step.place, step.name) not in shared})
        self._classify(samples.matches())
        with suppress(OutOfTimeError):
            for _ in range(_MOST_HARMLESS_DIFFERENCES):
                if not self._ignore_if_harmless(samples):
                    break

    def _classify(self, matches: dict[Step, Match]) -> None:
        self.matches = matches
        telling = (step for step, match in matches.items() if match.is_telling and step.name not in _SELECTING)
        agreeing = [step for step in telling if step.computes or step.is_kernel_result]
        unmatched = {step for step, match in matches.items() if match.share < 1}
        # One tile of a kernel says nothing of the other tiles of what the kernel read.
        partly = {(step.op, step.site) for step in unmatched if step.node}
        # The steps that lead to a value which the other side computes too.
        whole = {step for step in agreeing if (step.op, step.site) not in partly}
        self.cleared = ancestry(whole)
        # Those of them that lead to such a value in another result than the one that fails.
        self.confirmed = ancestry(whole.difference(self._side.behind))
        self.cleared |= ancestry(agreeing, lambda step, parent: parent.op is step.op)
        self.cleared -= {step for step in unmatched if step.site in self._in_both and matches[step].share < 0.5}
        # A weight that differs is reported where it is used.
        own = (s for s in self._side.steps if s.computes and s.place and (s.op.modules or not s.op.weight))
        # In the order in which they ran.
        self.differing = [step for step in own if step in unmatched and step not in self.cleared]

    def _ignore_if_harmless(self, samples: Samples) -> bool:
        """Ignores the first difference, and what follows from it, if the result doesn't depend on it.

        Such are a tile's padding, and rows that only this side computes. Returns whether it was ignored.
        """
        first = self.differing[:1]
        masks = {step: mask for step in first if (mask := self.matches[step].lacking) is not None}
        if not masks:
            return False
        change = partial(_disturbed, masks)
        try:
            result = self._side.edited(masks, change)
            if not torch.allclose(result, self._side.result, self._rtol, self._rtol * self._side.scale, equal_nan=True):
                return False
            samples.ignore_changes(self._side.intercept(masks, change))
        except UNSUITED:
            return False
        self._classify(samples.matches())
        return True

    def agreeing_before(self, step: Step | None) -> list[Step]:
        """Returns the arithmetic steps that agree, the last first: those that `step` depends on, or else all."""
        before = ancestry([step] if step else self._side.steps)
        matched = (each for each in reversed(self._side.steps) if each in before and each in self.matches)
        return [each for each in matched if self.matches[each].share == 1 and each.computes and each.place]


def _disturbed(
    masks: dict[Step, torch.Tensor], step: Step, compute: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    result = compute(*operands)
    return result.where(~masks[step], result * torch.linspace(1.1, 1.3, result.numel()).view(result.shape))
