"""Judges tokens, indices and codes that differ by the values that they were chosen from."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import reduce
from types import CodeType

import torch
from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import MAX_RANKED_VALUES, RANKED_VALUES_PER_ROW, TIE_AGREE_RATIO
from tolbot.protocol.verdict import Verdict, as_a_clause, because, more_severe
from tolbot.shadow.analysis.choices import is_ranking, is_rounding
from tolbot.shadow.analysis.chosen_operands import ChosenOperands
from tolbot.shadow.analysis.histories import Histories, Parting
from tolbot.shadow.analysis.op_check import OpChecker, OpStatus
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.ranked_values import (
    Group,
    Tail,
    chooses_wrongly,
    chosen_in_float64,
    groups_of,
    on_the_tape,
    without_ties,
)
from tolbot.shadow.rules import downcasts, float64_agreement, tie_wording
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.input_boundary import Question
from tolbot.shadow.rules.order import objection_to
from tolbot.shadow.rules.stored_choices import StoredChoices
from tolbot.shadow.tape import weights
from tolbot.shadow.tape.ops import Kind, Op, ancestors
from tolbot.shadow.tape.storages import Storages
from tolbot.tensors.dtypes import name_of
from tolbot.tensors.integers import MISSING

# Of one call's differences, this many are kept for the calls after it.
_REMEMBERED = 256


class Ties:
    """The judge of one test's choices. A sequence may be compared a token at a time, so it remembers its calls."""

    def __init__(
        self,
        storages: Storages,
        checker: OpChecker,
        op_names: OpNames,
        deadline: float,
        case_of: Callable[[Question], Case],
    ) -> None:
        self._storages, self._checker, self._op_names, self._deadline = storages, checker, op_names, deadline
        self._case_of, self._histories = case_of, Histories(storages.ops)
        self._earlier: list[tuple[Parting, Verdict]] = []
        # After a fault in the ranked values: the case in which to seek its line.
        self.faulty_case: Case | None = None

    def verdict(self, operands: ChosenOperands, test_code: Collection[CodeType]) -> Verdict:
        """Returns the most severe verdict on the differences, other than those that follow from an earlier one."""
        self.faulty_case = None
        places, followers, verdicts = self._first_differences(operands)
        if len(places):
            verdicts.insert(0, self._judge(operands, places, test_code))
            if verdicts[0].cause is Cause.TIE:
                verdicts[0].explanation += tie_wording.others(len(places) - 1, len(followers))
        verdict = reduce(more_severe, verdicts)
        if verdict.cause is Cause.TIE and not self._explains_lengths(operands, places, bool(followers)):
            verdict = because(
                Reason.UNVERIFIED, f"the lengths differ, which doesn't follow from this: {as_a_clause(verdict)}"
            )
        kept = [*places.tolist(), *followers][:_REMEMBERED]
        self._earlier += [(_parting(operands, place)._replace(position=None), verdict) for place in kept]
        return verdict

    def _first_differences(self, operands: ChosenOperands) -> tuple[torch.Tensor, list[int], list[Verdict]]:
        """Returns the places to judge, those that follow from others, and the verdicts of earlier calls on those."""
        places = (~operands.is_extra).nonzero()[:, 0]
        turns = max(sum(map(is_ranking, side.ops)) for side in operands.sides)
        if turns + bool(self._earlier) < 2:
            return places, [], []
        partings = {place: _parting(operands, place) for place in places.tolist()}
        first, followers, inherited = list[int](), list[int](), list[Verdict]()
        seen: dict[object, list[tuple[Parting, Verdict | None]]] = defaultdict(list)
        for earlier in self._earlier:
            seen[_ops_of(earlier[0])].append(earlier)
        for place, parting in sorted(partings.items(), key=lambda item: _time_of(item[1])):
            turns_before = (turn for turn in reversed(seen.values()) if self._histories.may_follow(parting, turn[0][0]))
            leader = next((e for turn in turns_before for e in turn if self._histories.follows(parting, e[0])), None)
            (followers if leader else first).append(place)
            inherited += [leader[1]] if leader and leader[1] else []
            seen[_ops_of(parting)].append((parting, None))
        return torch.tensor(sorted(first), dtype=torch.int64), followers, inherited

    def _explains_lengths(self, operands: ChosenOperands, places: torch.Tensor, is_a_generation: bool) -> bool:
        """Returns whether all that only one side has was generated after a first difference."""
        for side in operands.sides:
            extra = side.op_at[operands.is_extra & (side.values != MISSING)].unique().tolist()
            picks = list(filter(None, map(side.pick, places[:_REMEMBERED].tolist() if extra else ())))
            for number in extra:
                if not (
                    any(self._histories.is_given(side.ops[number], p) for p in picks)
                    if number >= 0
                    else is_a_generation
                ):
                    return False
        return True

    def _judge(self, operands: ChosenOperands, places: torch.Tensor, test_code: Collection[CodeType]) -> Verdict:
        known = torch.stack([side.op_at[places] >= 0 for side in operands.sides])
        if len(neither := places[~known.any(0)]):
            where = operands.describe(int(neither[0]))
            return because(
                Reason.EXACT, f"This is not a matter of tolerance: {where}, and no ranking or rounding chose either"
            )
        verdicts = []
        for index in (0, 1):
            if len(alone := places[known[index] & ~known[1 - index]]):
                groups = groups_of([operands.sides[index]], alone)
                judge = StoredChoices(self._storages, self._checker, self._op_names, self._deadline)
                verdicts.append(judge.verdict(operands, index, groups, self._earlier_turns(groups)))
        if len(both := places[known.all(0)]):
            verdicts.insert(0, self._judge_pairs(operands, groups_of(operands.sides, both), test_code))
        return reduce(more_severe, verdicts)

    def _judge_pairs(self, operands: ChosenOperands, groups: list[Group], test_code: Collection[CodeType]) -> Verdict:
        """Judges the earliest choices by themselves first. In a batch, later ones come after other rows have parted."""
        if objection := next(filter(None, (self._unlike(operands, group) for group in groups)), None):
            return objection
        rows = sum(len(group.rows[0].offsets) for group in groups)
        width = sorted((*RANKED_VALUES_PER_ROW, MAX_RANKED_VALUES // rows))[1]
        groups = [group.lined_up(width) for group in groups]
        verdict = self._judge_groups(operands, groups[:1], width, test_code)
        if verdict.cause is Cause.LOGIC and self._histories.have_parted(*(rows.op for rows in groups[0].rows)):
            self.faulty_case = None
            return _parted(operands, groups[0], "a choice that this check doesn't compare")
        if verdict.cause.rank < Cause.TIE.rank or not groups[1:]:
            return verdict
        later = self._judge_groups(operands, groups[1:], width, test_code)
        if later.cause is Cause.LOGIC and any(parted := [self._has_parted(operands, group) for group in groups[1:]]):
            self.faulty_case, later = None, _parted(operands, groups[1 + parted.index(True)], "an earlier choice")
            if rest := [group for group, has_parted in zip(groups[1:], parted, strict=True) if not has_parted]:
                later = more_severe(later, self._judge_groups(operands, rest, width, test_code))
        verdict = more_severe(verdict, later)
        if self.faulty_case and self._histories.have_parted(*(rows.op for rows in groups[-1].rows)):
            self.faulty_case = None  # The search would point at the first step that reads the other rows' tokens.
        return verdict

    def _has_parted(self, operands: ChosenOperands, group: Group) -> bool:
        """Returns whether a single sequence was given different tokens. In a batch, they may be another row's."""
        picks = (side.pick(int(group.places[0])) for side in operands.sides)
        is_single = all(pick and pick.rows == 1 for pick in picks)
        return is_single and self._histories.have_parted(*(rows.op for rows in group.rows))

    def _unlike(self, operands: ChosenOperands, group: Group) -> Verdict | None:
        """Flags choices that can't be set side by side, and an operator that chooses wrongly."""
        (first, second), where = group.rows, operands.describe(int(group.places[0]))
        if is_ranking(first.op) != is_ranking(second.op) or first.offsets.shape != second.offsets.shape:
            return self._by_results(operands, group)
        formats = [rows.op.outputs[0].dtype for rows in group.rows if _rounds_to_float8(rows.op)]
        if len(set(formats)) > 1:
            return because(Reason.TWINS_DIFFER, f"{where}, since they round to {' and '.join(map(name_of, formats))}")
        for index, (side, rows) in enumerate(zip(operands.sides, group.rows, strict=True)):
            name, chosen = (
                self._op_names.describe(rows.op),
                torch.cat([rows.real[group.row_at, at] for at in group.columns]),
            )
            if (chosen.isnan() | (chosen == torch.inf)).any():
                return because(Reason.NONFINITE, f"{name} is given NaN or infinity: {where}")
            if chooses_wrongly(side, group, index):
                verdict = because(
                    Reason.BROKEN_OPERATOR, f"{where}, and {name} is wrong on the values that it received"
                )
                return self._op_names.blame(verdict, rows.op)
        return None

    def _by_results(self, operands: ChosenOperands, group: Group) -> Verdict:
        """Judges sides that choose in different ways, as an argmax in chunks does, by their float64 results alone."""
        places, given, checker = group.places, self._earlier_turns([group]), self._checker.without_measuring()
        first, second = (chosen_in_float64(side, given, checker, self._deadline) for side in operands.sides)
        ops = [rows.op for rows in group.rows]
        if first is not None and second is not None and all(map(is_ranking, ops)):
            # Of equal values, either side may choose any.
            rows, columns = max(zip(group.rows, group.columns, strict=True), key=lambda pair: pair[0].offsets.shape[1])
            values = rows.real[group.row_at]
            is_unique = (values == values.gather(1, columns[:, None])).sum(1) == 1
            wrong = places[is_unique & (first[places] != second[places])].tolist()
            if wrong and not self._histories.have_parted(*ops):
                exact = f"{float(first[wrong[0]]):.10g} and {float(second[wrong[0]]):.10g}"
                return because(Reason.TWINS_DIFFER, f"{operands.describe(wrong[0])}. In float64 they have {exact}")
        how = " and ".join(f"{self._op_names.describe(rows.op)} from {rows.offsets.shape[1]:,}" for rows in group.rows)
        message = f"{operands.describe(int(places[0]))}, but they choose from different numbers of values: {how}"
        return because(Reason.UNVERIFIED, message)

    def _judge_groups(
        self, operands: ChosenOperands, groups: list[Group], width: int, test_code: Collection[CodeType]
    ) -> Verdict:
        """Returns `tie` only if rounding alone separates the values, and equal values would give equal results."""
        masks, place = [group.nearest(width) for group in groups], int(groups[0].places[0])
        case = None if all(group.is_shared for group in groups) else self._case(operands, groups, masks, test_code)
        objection = self._masked_on_one_side(operands, groups) or (case and self._objection(case))
        after = self._differs_after_choosing(operands, groups)
        if objection:
            where = operands.describe(_furthest_apart(groups, masks))
            if after:  # One side may hold the values in another order, and map its choice back.
                message = "the sides choose from different values, and also turn one choice into different results"
                return because(Reason.UNVERIFIED, f"{where}: {message}")
            self.faulty_case = case
            # An index into the values that were compared would mean nothing to the reader.
            explanation = re.sub(r" at \[\d+\] in float64", " in float64", objection.explanation)
            return replace(objection, explanation=f"{explanation} {where[0].upper()}{where[1:]}.")
        steps = (op for group in groups for rows in group.rows for op in rows.between)
        if broken := next((op for op in steps if self._checker.check(op).status is not OpStatus.SOUND), None):
            message = (
                f"{self._op_names.describe(broken)} has more error than rounding explains: {operands.describe(place)}"
            )
            return self._op_names.blame(because(Reason.COARSE_KERNEL, message), broken)
        if after:
            return after
        verdict = tie_wording.tie(operands, groups, masks[0], case.evidence if case else None, self._op_names)
        if cast := case and _stray_cast(case):
            verdict.explanation += f" Note that {as_a_clause(cast)}."
        return verdict

    def _case(
        self, operands: ChosenOperands, groups: list[Group], masks: list[torch.Tensor], test_code: Collection[CodeType]
    ) -> Case:
        refs = [
            on_the_tape(self._storages, [(g.rows[i], m) for g, m in zip(groups, masks, strict=True)]) for i in (0, 1)
        ]
        weights.link_weights(self._storages, refs)
        given, verb = self._earlier_turns(groups), "ranks" if is_ranking(groups[0].rows[0].op) else "rounds"
        sides = [
            Side(f"what `{side.text}` {verb}", ref, ancestors([ref.version], stop=given))
            for side, ref in zip(operands.sides, refs, strict=True)
        ]
        return self._case_of(Question(sides, test_code, Tolerance(), None, None, given))

    def _earlier_turns(self, groups: list[Group]) -> set[Op]:
        """Returns the choices of earlier tokens. They are input data: in float64 both sides might go another way."""
        own = {rows.op for group in groups for rows in group.rows if is_ranking(rows.op)}
        return self._histories.earlier_turns(own)

    def _objection(self, case: Case) -> Verdict | None:
        """Returns why the values' difference is not known to be rounding, if it isn't."""
        evidence = case.evidence
        if evidence.is_empty:
            return None
        first, second = (side.text for side in evidence.sides)
        if all(len(ops) == 1 for ops in evidence.ops) and not torch.equal(*evidence.real):
            return because(Reason.TWINS_DIFFER, f"{first} and {second} are different elements of the same data")
        if (objection := objection_to(case, excused=Reason.STRAY_CAST)) and not objection.cause.is_rounding:
            return objection
        if not any(map(evidence.opaque, (0, 1))) and (gap := float64_agreement.faint_gap(evidence, TIE_AGREE_RATIO)):
            message = f"{first} and {second} differ by up to {gap:.2g} in float64 too, far less than their rounding"
            return because(Reason.FAINT_DIFFERENCE, f"{message}. That may be an intended approximation or a subtle bug")
        return None

    def _masked_on_one_side(self, operands: ChosenOperands, groups: list[Group]) -> Verdict | None:
        for group in groups:
            for at in group.columns:
                first, second = (rows.real[group.row_at, at].isinf() for rows in group.rows)
                if not torch.equal(first, second):
                    masking, other = operands.sides[:: 1 if (first & ~second).any() else -1]
                    return because(
                        Reason.TWINS_DIFFER, f"`{masking.text}` masks a choice with -inf that `{other.text}` allows"
                    )
        return None

    def _differs_after_choosing(self, operands: ChosenOperands, groups: list[Group]) -> Verdict | None:
        """Gives both sides the same values to choose from, and flags results that differ even then."""
        sides, places = operands.sides, torch.cat([group.places for group in groups])
        rows_of = [[group.rows[index] for group in groups] for index in (0, 1)]
        tails = [Tail(side, own, self._checker, self._deadline) for side, own in zip(sides, rows_of, strict=True)]
        # The float64 run doesn't round to float8.
        rtol = 1e-3 * any(_rounds_to_float8(rows.op) for rows in groups[0].rows)
        for index in (0, 1):
            values = [without_ties(group, index) for group in groups]
            first, second = (tail.results(values, own)[places] for tail, own in zip(tails, rows_of, strict=True))
            if len(wrong := (~first.isclose(second, rtol, 0)).nonzero()[:, 0]):
                at, names = int(wrong[0]), dict.fromkeys(self._op_names.describe(rows.op) for rows in groups[0].rows)
                message = (
                    f"{operands.describe(int(places[at]))}. Given the very same values to choose from, they would "
                    f"have {float(first[at]):.10g} and {float(second[at]):.10g}"
                )
                if other := self._other_decision(tails, groups):
                    doubt = f"both also depend on {self._op_names.describe(other)}"
                elif operands.is_sorted_in_python:
                    doubt = "a sort in Python can't be followed. Sort the tensors instead"
                elif torch.equal(*(tail.results(values, rows_of[index])[places] for tail in tails)):
                    doubt = "each also holds other choices, as packed codes do. Compare them one by one"
                else:
                    return because(Reason.TWINS_DIFFER, f"{message}. So the fault is in or after {' or '.join(names)}")
                return because(Reason.FLIPPED_MASK, f"{message}, but {doubt}")
        for side, tail, own in zip(sides, tails, rows_of, strict=True):
            exact = tail.from_real_choices()[places]
            if len(wrong := (~exact.isclose(side.values[places], rtol, 0)).nonzero()[:, 0]):
                at, name = int(wrong[0]), self._op_names.describe(own[0].op)
                message = f"`{side.text}` would have {float(exact[at]):.10g}, but is rounded after {name} has chosen"
                return because(Reason.UNVERIFIED, f"{operands.describe(int(places[at]))}. {message}")
        return None

    def _other_decision(self, tails: list[Tail], groups: list[Group]) -> Op | None:
        """Returns another step that only one side's result depends on and that rounding may have tipped, if any."""
        given = self._earlier_turns(groups)
        own = ancestors((v for op in tails[0].others ^ tails[1].others for v in op.output_versions), stop=given) - given
        shared = ancestors(v for op in tails[0].others & tails[1].others for v in op.output_versions)
        return min(filter(_decides, own - shared), key=lambda op: -op.index, default=None)


def _parted(operands: ChosenOperands, group: Group, choice: str) -> Verdict:
    where = operands.describe(int(group.places[0]))
    return because(Reason.FLIPPED_MASK, f"{where}, but the sides had already parted at {choice}")


def _rounds_to_float8(op: Op) -> bool:
    return op.traits.casts and op.outputs[0].inexact


def _furthest_apart(groups: list[Group], masks: list[torch.Tensor]) -> int:
    """Returns the place in whose row the sides' values differ most. Others may be ties."""
    gaps = [
        (group.rows[0].real - group.rows[1].real).abs().nan_to_num(0.0).where(mask, 0).amax(1)[group.row_at]
        for group, mask in zip(groups, masks, strict=True)
    ]
    return int(torch.cat([group.places for group in groups])[torch.cat(gaps).argmax()])


def _stray_cast(case: Case) -> Verdict | None:
    """Flags a downcast that nothing in the test's own files asks for."""
    files = {code.co_filename for code in case.test_code}
    own = {op.code for op in case.evidence.interpreter.ops if op.code and op.code.co_filename in files}
    return downcasts.stray_cast(dataclasses.replace(case, test_code=own))


def _decides(op: Op) -> bool:
    compares = any(ref.inexact for ref in op.inputs) and not all(ref.inexact for ref in op.outputs)
    return op.kind is Kind.OPAQUE or is_rounding(op) or (op.is_arithmetic and compares)


def _parting(operands: ChosenOperands, place: int) -> Parting:
    index = tuple(at for at, size in zip(operands.position(place), operands.shape, strict=True) if size > 1)
    return Parting(index, [side.pick(place) for side in operands.sides])


def _ops_of(parting: Parting) -> object:
    return tuple(pick and pick.op for pick in parting.picks)


def _time_of(parting: Parting) -> int:
    return max((pick.op.index for pick in parting.picks if pick), default=0)
