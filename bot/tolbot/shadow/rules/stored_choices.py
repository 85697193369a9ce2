"""Judges choices that only one side can be followed to. The other holds stored values, or comes from opaque code."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import MIN_DRAWS, RANKED_VALUES_PER_ROW, STORED_TIE_SIGMAS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.choices import is_ranking
from tolbot.shadow.analysis.chosen_operands import ChosenOperands
from tolbot.shadow.analysis.interpreter import Interpreter, RoundingConfig
from tolbot.shadow.analysis.op_check import OpChecker, OpStatus
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.ranked_values import Group, chooses_wrongly, on_the_tape
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO
from tolbot.shadow.rules import tie_wording
from tolbot.shadow.tape import weights
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.shadow.tape.storages import Storages
from tolbot.tensors.dtypes import ulp


class StoredChoices(NamedTuple):
    """A stored choice is one more rounded run of the same code, so it must lie within rounding of the true one."""

    storages: Storages
    checker: OpChecker
    op_names: OpNames
    deadline: float

    def verdict(self, operands: ChosenOperands, index: int, groups: list[Group], given: Collection[Op]) -> Verdict:
        """Returns the verdict on the place whose gap is largest next to its rounding. Side `index` is followed."""
        side, other = operands.sides[index], operands.sides[1 - index]
        places, op = torch.cat([group.places for group in groups]), groups[0].rows[0].op
        where = operands.describe(int(places[0]))
        is_plain = torch.equal(side.values[places], side.chosen[places]) and all(map(_has_a_gap, groups))
        if not is_plain or any(chooses_wrongly(side, group, 0) for group in groups):
            return because(Reason.NO_TWIN, f"{where}, and neither is the plain result of a ranking or a rounding")
        for group in groups if is_ranking(op) else ():
            theirs = other.values[group.places].long()
            if len(outside := group.places[(theirs < 0) | (theirs >= group.rows[0].offsets.shape[1])]):
                message = f"{operands.describe(int(outside[0]))}, which {self.op_names.describe(op)} can't have chosen"
                return because(Reason.FAR_FROM_REFERENCE if other.is_stored else Reason.NO_TWIN, message)
            group.columns.append(theirs)
        masks = [group.nearest(RANKED_VALUES_PER_ROW[0]) for group in groups]
        ref = on_the_tape(self.storages, [(group.rows[0], mask) for group, mask in zip(groups, masks, strict=True)])
        weights.link_weights(self.storages, [ref, ref])
        interpreter = Interpreter([ref], given, self.checker, self.deadline)
        if doubtful := next((op for op in interpreter.ops if op not in given and self._is_in_doubt(op)), None):
            message = f"{where}, but the rounding of {self.op_names.describe(doubtful)} is not known to be sound"
            return self.op_names.blame(because(Reason.NO_TWIN, message), doubtful)
        exact = interpreter.run(RoundingConfig("twin"))[0]
        count = MIN_DRAWS * (2 if is_ranking(op) else 8)
        draws = torch.stack(
            [interpreter.run(RoundingConfig("rounding", "stochastic"), n)[0] - exact for n in range(count)]
        )
        parts = torch.cat([exact[None], draws / STOCHASTIC_ERROR_RATIO]).split([int(mask.sum()) for mask in masks], 1)
        measured = [_gaps(*each, other.values) for each in zip(groups, masks, parts, strict=True)]
        gaps, errors = (torch.cat(column) for column in zip(*measured, strict=True))
        at = int((times := (gaps / errors).nan_to_num(0.0, torch.inf)).argmax())
        where, gap, error = operands.describe(int(places[at])), float(gaps[at]), float(errors[at])
        if other.is_stored and times[at] <= STORED_TIE_SIGMAS[0]:
            return tie_wording.stored_tie(where, gap, error, op, self.op_names)
        message = (
            f"{where}. In float64, the value that {self.op_names.describe(op)} gets would have to move by {gap:.2g} "
            f"for that, where rounding explains about {error:.2g}"
        )
        if not other.is_stored:
            return because(
                Reason.NO_TWIN, f"{message}. `{other.text}` can't be followed to the values that it was chosen from"
            )
        if times[at] <= STORED_TIE_SIGMAS[1]:
            return because(Reason.STORED_IN_DOUBT, f"{message}, which is too close to tell rounding from a bug")
        return because(Reason.FAR_FROM_REFERENCE, message)

    def _is_in_doubt(self, op: Op) -> bool:
        op_check = self.checker.check(op)
        return op.kind is Kind.OPAQUE or not op_check.runs or op_check.status is not OpStatus.SOUND


def _has_a_gap(group: Group) -> bool:
    """Returns whether it is a ranking, or rounds to the nearest code."""
    op = group.rows[0].op
    return is_ranking(op) or op.name == "round" or (op.traits.casts and op.outputs[0].inexact)


def _gaps(
    group: Group, mask: torch.Tensor, runs: torch.Tensor, stored: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns how far each place's value is from giving the stored result, and the expected rounding error of that.

    `runs` holds the float64 result for the values in `mask`, and then draws of its error.
    """
    rows, row_numbers = group.rows[0], mask.nonzero()[:, 0]
    exact, errors, among = runs[0], runs[1:].nan_to_num(0.0, 0.0, 0.0), mask.reshape(-1).cumsum(0).view(mask.shape) - 1
    own = exact[among[group.row_at, group.columns[0]]]
    least = ulp(own, rows.version.dtype) / 12**0.5
    if not is_ranking(rows.op):
        step = ulp(own, rows.op.outputs[0].dtype) if rows.op.traits.casts else 1.0
        gaps = ((own - stored[group.places]).abs() - step / 2).clamp(min=0)
        return gaps, errors.square().mean(0).sqrt()[group.row_at].maximum(least)

    def row_means(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(values), len(mask)).index_add_(1, row_numbers, values) / mask.sum(1)

    # An error that a whole row shares changes no choice.
    spread = row_means((errors - row_means(errors)[:, row_numbers]).square()).mean(0).sqrt()[group.row_at]
    return (own - exact[among[group.row_at, group.columns[1]]]).abs(), 2**0.5 * spread.maximum(least)
