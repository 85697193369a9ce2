"""Decides from two versions' steps whether they do the same mathematics, and which changed lines are to blame."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import (
    FEW_ELEMENTS,
    LOST_PRECISION_RATIO,
    LOST_PRECISION_RATIO_FEW_ELEMENTS,
    OPAQUE_AMPLIFICATION_BITS,
)
from tolbot.protocol.steps import Computation, Result, Source, Step
from tolbot.run.against.matching import Steps, Trail, counterparts, relative_error
from tolbot.run.against.suspects import Lead, Search, Version, rank_leads

# A step differs if it does by this share of what the result does, even where rounded constants could explain it.
_SHARE_OF_THE_GAP = 1 / 16


class Conclusion(NamedTuple):
    """The answer for one check. If `same_math` is None, `why` is a clause that gives the reason."""

    same_math: bool | None
    why: str = ""
    leads: Sequence[Lead] = ()
    # How far the float64 results are apart, as a share of their size, or the factor by which the error grew.
    size: float = 0.0
    rounding: float | None = None
    # The first step that differs.
    step: Step | None = None
    # The files in which the change computes values that differ.
    files: Collection[str] = ()
    has_stored_operand: bool = False
    fails_on_both: bool = False


class Matcher:
    """Compares one check's steps in the change with those in the base."""

    def __init__(
        self, head: Computation, base: Computation, versions: tuple[Version, Version], *, bitwise: bool
    ) -> None:
        """With `bitwise`, the check fails on any change of rounding, so the line of that change is sought too."""
        self._bitwise = bitwise
        self._head, self._base, self._versions = Steps(head), Steps(base), versions
        theirs = {result.position: result for result in base.results}
        both = ((result, theirs[result.position]) for result in head.results if result.position in theirs)
        self._pairs = [(new, old) for new, old in both if not (new.is_stored or old.is_stored)]
        self._has_stored_operand = any(result.is_stored or result.is_data for result in head.results)
        self._results = head.results
        self._has_other_calls = theirs.keys() != {result.position for result in head.results}

    def conclusion(self) -> Conclusion:
        if differing := [pair for pair in self._pairs if self._gap(*pair) > self._noise(*pair)]:
            return self._where_results_differ(differing)._replace(has_stored_operand=self._has_stored_operand)
        if self._has_other_calls:
            return Conclusion(None, "the check compares another number of operands there")
        if not self._pairs:
            return Conclusion(None, "both operands are stored values")
        return self._where_results_agree()

    def _gap(self, new: Result, old: Result) -> float:
        first, second = self._head.steps[new.step].signature, self._base.steps[old.step].signature
        return first.distance(second) if first and second else math.inf

    def _norm(self, new: Result) -> float:
        signature = self._head.steps[new.step].signature
        return signature.norm if signature else 0.0

    def _noise(self, new: Result, old: Result) -> float:
        return self._head.float64_noise(new.step) + self._base.float64_noise(old.step)

    def _trails(self, pairs: Sequence[tuple[Result, Result]], rtol: float) -> tuple[Trail, Trail]:
        in_base, in_head = counterparts(self._head, self._base, rtol), counterparts(self._base, self._head, rtol)
        return (
            Trail(self._head, (new.step for new, _ in pairs), lambda index: bool(in_base(index))),
            Trail(self._base, (old.step for _, old in pairs), lambda index: bool(in_head(index))),
        )

    def _where_results_differ(self, pairs: list[tuple[Result, Result]]) -> Conclusion:
        trails = self._trails(pairs, 0.0)
        size = max(self._gap(new, old) / (self._norm(new) or 1.0) for new, old in pairs)
        constant, carrier = self._rounded_inputs(trails)
        if significand := self._precision_of(carrier) if carrier else constant:
            # An error that was computed outside torch is compared with zero, and may be nothing but rounding.
            has_no_scale = carrier and any(result.is_data and not self._norm(result) for result in self._results)
            effects = (
                self._gap(new, old) <= self._head.effect_of_rounding(new.step, significand) for new, old in pairs
            )
            if has_no_scale or all(effects):
                if carrier is None:
                    return self._where_results_agree()
                why = "the results differ by no more than rounding, which a float64 run can't undo behind"
                return Conclusion(None, why, step=carrier)
            trails = self._trails(pairs[:1], min(4 * 2.0**-significand, _SHARE_OF_THE_GAP * size))
        elif pairs[1:]:
            trails = self._trails(pairs[:1], 0.0)
        files = {step.file for step in trails[0].differing if step.source is Source.ARITHMETIC}
        first = _likeliest_first(*trails), _likeliest_first(*trails[::-1])
        return Conclusion(
            False, leads=self._leads(trails, first, by_precision=False), size=size, step=first[0][0], files=files
        )

    def _rounded_inputs(self, trails: tuple[Trail, Trail]) -> tuple[int, Step | None]:
        """Looks for rounding that float64 doesn't undo, and that only one version has.

        Returns the precision of rounded constants, or 0, and the narrowest step that gives other rounded values.
        """
        in_float32 = self._head.narrowest <= FLOAT32.bits and all(
            self._base.steps[old.step].bits <= FLOAT32.bits or self._is_a_copy(old) for _, old in self._pairs
        )
        constant = 0
        for trail, other in zip(trails, (self._base, self._head), strict=True):
            for step in trail.differing:
                is_own = step.source is Source.IMPORTED or not other.numbers.issuperset(step.rounded_numbers)
                if (in_float32 or step.source is Source.IMPORTED) and (
                    is_own or (step.is_rounded_constant and step.bits == FLOAT32.bits)
                ):
                    constant = FLOAT32.bits
        new, old = ([step for step in trail.first if _keeps_its_rounding(step)] for trail in trails)
        carriers = [step for step in new if any(step.name == other.name for other in old)]
        # One version may do in numpy or Python what the other does in torch.
        carriers += [step for step in (*new, *old) if step.source is Source.IMPORTED]
        for trail, other in zip(trails, (self._base, self._head), strict=True):
            narrow = (step for step in trail.first if step.rounded_to < FLOAT32.bits)
            carriers += [
                replace(s, bits=s.rounded_to, reads=[]) for s in narrow if set(s.rounded_numbers) - other.numbers
            ]
        return constant, min(carriers, key=lambda step: step.bits, default=None)

    def _precision_of(self, carrier: Step) -> int:
        """Returns how many bits of an opaque result are the same in two versions that only round differently."""
        equal = counterparts(self._head, self._base, 0.0)
        is_own = any(step is carrier for step in self._head.steps)
        if is_own and carrier.reads and all(_has_same_bits(self._head.steps[i], equal(i)) for i in carrier.reads):
            return min(carrier.bits, FLOAT32.bits)
        return max(
            min(self._head.narrowest if carrier.reads else carrier.bits, FLOAT32.bits) - OPAQUE_AMPLIFICATION_BITS, 1
        )

    def _is_a_copy(self, old: Result) -> bool:
        """Returns whether a result only widens values, as `.item()` does."""
        step = self._base.steps[old.step]
        while step.source is Source.MOVE and step.reads and step.bits > FLOAT32.bits:
            step = self._base.steps[step.reads[0]]
        return step.bits <= FLOAT32.bits or step.source is not Source.ARITHMETIC

    def _where_results_agree(self) -> Conclusion:
        """Returns the conclusion for the same mathematics, with the lines that lost precision if any was lost."""
        rounding = max((new.worst_error + old.worst_error for new, old in self._pairs), default=0.0)
        growth, new, _ = max(((self._growth(*pair), *pair) for pair in self._pairs), default=(0.0, None, None))
        signature = new and self._head.steps[new.step].signature
        few = not signature or signature.elements < FEW_ELEMENTS
        if not new or growth < (LOST_PRECISION_RATIO_FEW_ELEMENTS if few else LOST_PRECISION_RATIO):
            return Conclusion(True, leads=self._rounding_leads() if self._bitwise else (), rounding=rounding)
        in_base, in_head = (
            counterparts(*each, 2.0**-22) for each in ((self._head, self._base), (self._base, self._head))
        )
        allowed = min(math.sqrt(growth), 16)

        def is_as_accurate(index: int) -> bool:
            return any(relative_error(self._head.steps[index]) <= allowed * relative_error(o) for o in in_base(index))

        trail = Trail(self._head, [new.step], is_as_accurate)
        lossy = {id(step) for index, step in enumerate(self._head.steps) if step.signature and in_base(index)}
        head_first = sorted(trail.first, key=lambda step: id(step) not in lossy)
        # An upcast that the change removed holds the same values as a step of the change's, in more bits.
        upcasts = [
            step
            for index, step in enumerate(self._base.steps)
            if step.source is Source.MOVE and self._versions[1].statement_of(step) and not step.is_trivial
            if in_head(index) and step.bits > max(other.bits for other in in_head(index))
        ]
        leads = self._leads((trail, Trail(self._base, [], bool)), (head_first, upcasts), by_precision=True)
        return Conclusion(True, leads=leads, size=growth, rounding=rounding, step=head_first[0])

    def _rounding_leads(self) -> list[Lead]:
        """Returns the changed lines behind the first steps whose real values are not the base's."""

        def trail(own: Steps, other: Steps, side: int) -> Trail:
            equal = counterparts(own, other, 0.0)

            def has_same_bits(index: int) -> bool:
                return _has_same_bits(own.steps[index], equal(index))

            return Trail(
                own, (pair[side].step for pair in self._pairs if not has_same_bits(pair[side].step)), has_same_bits
            )

        trails = trail(self._head, self._base, 0), trail(self._base, self._head, 1)
        return self._leads(trails, (trails[0].first, trails[1].first), by_precision=True)

    def _growth(self, new: Result, old: Result) -> float:
        return relative_error(self._head.steps[new.step]) / relative_error(self._base.steps[old.step])

    def _leads(
        self, trails: tuple[Trail, Trail], first: tuple[list[Step], list[Step]], by_precision: bool
    ) -> list[Lead]:
        head = Search(*self._versions, trails[0], self._base.numbers, by_precision=by_precision)
        return rank_leads(
            head, Search(*self._versions[::-1], trails[1], self._head.numbers, by_precision=by_precision), *first
        )


def _has_same_bits(step: Step, equal: Sequence[Step]) -> bool:
    """Returns whether one of the steps with the same float64 values has the same real values, by its error."""
    return not step.signature or any(math.isclose(step.error, other.error, rel_tol=1e-6) for other in equal)


def _keeps_its_rounding(step: Step) -> bool:
    """Returns whether a step gives rounded results that can't be computed again: opaque, or made before the test."""
    return step.bits < 64 and (
        step.source in (Source.OPAQUE, Source.IMPORTED) or (step.source is Source.DATA and not step.file)
    )


def _likeliest_first(own: Trail, other: Trail) -> list[Step]:
    """Sorts a version's first differing steps.

    One may be harmless, and part of a rewritten formula that never gets to agree again. It is less likely so if it is
    data, or if the other version applies the same operator to the same values.
    """

    def inputs(trail: Trail, step: Step) -> set[object]:
        read = (trail.own.steps[index] for index in step.reads)
        signatures = (each.signature for each in read if not each.is_trivial)
        return {(step.name, each.elements, f"{each.norm:.8g}") for each in signatures if each}

    theirs = {key for step in other.first for key in inputs(other, step)}
    return sorted(own.first, key=lambda step: step.source is not Source.DATA and theirs.isdisjoint(inputs(own, step)))
