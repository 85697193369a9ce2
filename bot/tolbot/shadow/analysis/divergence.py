"""Finds the first operator at which two sides that share a structure stop agreeing in float64."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

import torch

from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import Buffers
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.same_model import run_one_model
from tolbot.shadow.tape.ops import Op, Version, ancestors

# The count of a tensor's values, and the sums of their magnitudes and their squares. No order changes them.
Print = tuple[int, float, float]
# What float64's own rounding may change them by: in general, and where both sides run one model.
_LAST_BITS = 1e-11, 1e-13
# Sides are built alike if they have this share of their operators in common.
_ALIKE = 0.7


def first_divergent_op(evidence: Evidence, index: int) -> Op | None:
    """Of this side. None where that would be a guess."""
    prints = _prints(evidence)
    mine, theirs = ([op for op in evidence.ops[i] if evidence.program.computes(op)] for i in (index, 1 - index))
    others = evidence.sides[1 - index].ops
    scale, one_model = evidence.scale(index), run_one_model(evidence)
    looseness = max(4 * evidence.twin_noise.rms / (scale or 1), _LAST_BITS[one_model])
    known = _Known([found for version, found in prints.items() if version.op in others], looseness)
    if one_model and (first := _first_to_differ(mine, theirs, prints, known)):
        return first
    agreed = [
        op for op in mine if any(known.has(prints[ref.version]) for ref in op.outputs[:1] if ref.version in prints)
    ]
    settled = ancestors(ref.version for op in agreed if op.is_arithmetic and op.reads for ref in op.outputs)
    apart = [
        op for op in mine if op not in settled and op.is_arithmetic and op.reads and any(r.inexact for r in op.outputs)
    ]
    if not apart:
        return None
    first = next((op for op in apart if not op.weight or op.modules), apart[0])  # A weight shows where it is used.
    # Both sides go on from a value that each computed for itself, or they run the same operators.
    if _go_on_from(
        [version for version in first.reads if version.op in settled and version.op in mine], theirs, prints, known
    ):
        return first
    names = [Counter(op.name for op in ops if op.is_arithmetic) for ops in (mine, theirs)]
    alike = (names[0] & names[1]).total() >= _ALIKE * max(counts.total() for counts in names)
    counterparts = [op for op in theirs if op.name == first.name]
    return first if alike and _go_on_from(first.reads, counterparts, prints, known) else None


class _Known:
    def __init__(self, prints: list[Print], looseness: float) -> None:
        self._share = looseness
        self._by_count: dict[int, list[Print]] = defaultdict(list)
        for found in sorted(prints):
            self._by_count[found[0]].append(found)

    def has(self, wanted: Print) -> bool:
        count, size, _ = wanted
        same = self._by_count[count]
        near = same[
            bisect_left(same, (count, size * (1 - self._share))) : bisect_right(
                same, (count, size * (1 + self._share), torch.inf)
            )
        ]
        return size > 0 and any(self.alike(wanted, other) for other in near)

    def alike(self, one: Print, other: Print) -> bool:
        return all(abs(a - b) <= 2 * self._share * a for a, b in zip(one, other, strict=True))


def _first_to_differ(mine: list[Op], theirs: list[Op], prints: dict[Version, Print], known: _Known) -> Op | None:
    """The first operator that its own line gives another result from the same values. A later norm may undo that."""
    on_line: dict[object, list[Op]] = defaultdict(list)
    for op in theirs:
        on_line[op.code, op.line, op.name].append(op)
    for op in mine:
        made = next((prints[ref.version] for ref in op.outputs[:1] if ref.version in prints), None)
        if op.modules and op.is_arithmetic and made and made[1] and not known.has(made):
            same = [[prints[v] for v in other.reads if v in prints] for other in on_line[op.code, op.line, op.name]]
            given = [prints[version] for version in op.reads if version in prints]
            alike = any(len(read) == len(given) and all(map(known.alike, given, read)) for read in same)
            return op if alike else None
    return None


def _go_on_from(values: list[Version], ops: list[Op], prints: dict[Version, Print], known: _Known) -> bool:
    """Whether one of these operators reads the like of one of these values."""
    given = [prints[version] for version in values if version in prints]
    return any(known.alike(one, prints[v]) for op in ops for v in op.reads if v in prints for one in given)


def _prints(evidence: Evidence) -> dict[Version, Print]:
    prints: dict[Version, Print] = {}

    def note(op: Op, made: Buffers) -> None:
        for version, flat in made.items():
            if flat.is_floating_point():
                sizes = flat.abs().nan_to_num_(0.0, 0.0, 0.0).clamp_(max=1e4)  # A mask's value would drown the rest.
                prints[version] = len(flat), float(sizes.sum()), float(sizes.dot(sizes))

    evidence.run(RoundingConfig("twin"), note)
    return prints
