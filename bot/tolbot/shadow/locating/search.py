"""Searches for the line behind a fault, within a budget of work."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.locating.edits import Edit, EditKind, edits_of
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.matching import Matching
from tolbot.shadow.locating.owners import Owner
from tolbot.shadow.locating.repairs import Found, RepairSearch
from tolbot.shadow.locating.samples import Samples
from tolbot.shadow.locating.side_runs import SideRuns
from tolbot.shadow.locating.steps import Step, ancestry
from tolbot.shadow.tape.ops import Line, Op, Ref, ancestors, descendants, in_order

# The limit on the edited runs for one check.
_MOST_RUNS = 500
# Two values may count as one if they differ by this share of the results' gap, and always do within the second.
_SHARE_OF_THE_GAP, _MIN_RTOL = 1e-4, 1e-13
# Related results are followed if they take at most this many times the side's own elements, plus some.
_RELATED_RATIO, _RELATED_ELEMENTS, _ELEMENTS_PER_OPERATOR = 3, 1 << 20, 1000


class Leads(NamedTuple):
    """What the search found on the side that it examined, whose position among the operands is `position`."""

    position: int
    side: SideRuns
    other: SideRuns
    # None if the other side has no steps to match.
    matching: Matching | None
    # They end at the first that is proved.
    repairs: list[Found]


def search(
    fault: Fault,
    tape: Sequence[Op],
    owner_of: Callable[[Step], Owner],
    likely: Collection[Line | None],
    work: float,
    deadline: float,
) -> Leads:
    """Matches the sides' values, then tries edits, on `likely` lines first, until `work` is spent or time runs out."""
    checker = fault.checker.without_measuring()
    related = _related_results(fault, tape) if fault.fixed is None else [[], []]
    sides = [SideRuns(s.ref, r, fault.inputs, checker, deadline) for s, r in zip(fault.sides, related, strict=True)]
    position = _side_to_examine(fault, sides, owner_of)
    side, other = sides[position], sides[1 - position]
    side.is_edited = True
    repair, matching = RepairSearch(side, other.result, fault.noise), None
    if fault.fixed is None and any(step.computes for step in other.steps):
        least = max(_MIN_RTOL, fault.noise / (other.scale or 1))
        samples = Samples(side, least, _SHARE_OF_THE_GAP * repair.relative_gap)
        matching = Matching(side, other, samples, fault.same_model)
    edits = sorted(
        edits_of(side.steps, other.steps, matching.matches if matching else {}), key=_ranker(side, matching, owner_of)
    )
    edits.sort(key=lambda edit: edit.steps[0].place not in likely)
    if matching:  # Such an edit would break another result, which is right.
        edits = [edit for edit in edits if not matching.confirmed.issuperset(edit.steps)]
    if fault.is_stored and any(step.computes and owner_of(step) < Owner.TEST for step in side.steps):
        edits = [edit for edit in edits if owner_of(edit.steps[0]) < Owner.TEST]  # They were stored for these inputs.
    found: list[Found] = []
    with suppress(OutOfTimeError):
        for each in repair.repairs(edits, _MOST_RUNS, work):
            # It only makes up for the fault if it spoils values that were right.
            spoils = matching and isinstance(each.edit.number, float) and matching.cleared.issuperset(each.edit.steps)
            found.append(each._replace(proved=False) if spoils else each)
            if found[-1].proved:
                break
    return Leads(position, side, other, matching, found)


def _side_to_examine(fault: Fault, sides: list[SideRuns], owner_of: Callable[[Step], Owner]) -> int:
    """Returns the side under test: the one that runs the project's code, or else the one that isn't the reference."""

    def preference(index: int) -> tuple[bool, bool, bool, bool]:
        owners = {owner_of(step) for step in sides[index].steps if step.computes}
        return index != fault.fixed, bool(owners), Owner.PROJECT in owners, index != fault.reference

    return max((0, 1), key=preference)


def _related_results(fault: Fault, tape: Sequence[Op]) -> list[list[Ref]]:
    """Returns, for each side, the other results that depend on its steps and on none of the other side's."""
    own = [{op for op in side.ops if op.is_arithmetic and op.reads and op not in fault.inputs} for side in fault.sides]
    later = [set(descendants(list(tape), ops)) for ops in own]
    results = []
    for index, side in enumerate(fault.sides):
        # What is made from the wrong result may hide its fault, as a softmax hides an offset.
        spoilt = descendants(list(tape), (op for op in tape if side.ref.version in op.reads))
        extra = in_order(op for op in later[index].difference(later[1 - index], spoilt) if op.is_arithmetic)
        read = ancestors((version for op in extra for version in op.reads), stop=fault.inputs)
        ends = [ref for op in extra if op not in read and op not in side.ops for ref in op.outputs]
        added = ancestors((ref.version for ref in ends), stop=fault.inputs) - side.ops
        results.append(ends if _size(added) <= _RELATED_RATIO * _size(own[index]) + _RELATED_ELEMENTS else [])
    return results


def _size(ops: set[Op]) -> int:
    made = (sum(version.length for version in op.output_versions) for op in ops if op.is_arithmetic)
    return sum(elements + _ELEMENTS_PER_OPERATOR for elements in made)


def _ranker(
    side: SideRuns, matching: Matching | None, owner_of: Callable[[Step], Owner]
) -> Callable[[Edit], tuple[int, ...]]:
    """Returns the sort key for edits. Those at the first difference lead, and those that spoil what agrees trail."""
    order = {step: at for at, step in enumerate(side.steps)}
    cleared = matching.cleared if matching else set()
    first = matching.differing[:1] if matching else []
    near = {step.place for step in ancestry(first, lambda step, parent: parent not in cleared)}

    def rank(edit: Edit) -> tuple[int, ...]:
        step, lines = edit.steps[0], len({each.place for each in edit.steps})
        # A wrong position gives values that are right for another.
        spoils = edit.kind not in (EditKind.MASK, EditKind.OFFSET) and cleared.issuperset(edit.steps)
        is_far = step.place not in near
        return spoils, edit.kind is EditKind.FACTOR, is_far, owner_of(step), edit.kind, lines, order[step]

    return rank
