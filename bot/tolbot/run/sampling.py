"""The inputs that one check was tried on, and the tolerance that they ask for."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RATIO_RULE, RequiredTolerance
from tolbot.numerics.sizing import errs_by_cancellation, is_purely_relative, round_up, size
from tolbot.numerics.thresholds import LARGEST_RTOL, LEAST_ELEMENTS, LEAST_INPUTS, MARGIN, SETTLED_DEVIATIONS, STEADY
from tolbot.protocol.replays import Replay

# Against an exact reference the ratio is infinite, which JSON lacks.
LARGEST_RATIO = 1e9


@dataclass(frozen=True)
class Sample:
    """One check on one input."""

    input_index: int
    operand_hashes: tuple[str, str]
    check: Check
    stats: Stats
    measured_requirement: RequiredTolerance

    @classmethod
    def of(cls, replay: Replay, key: CheckKey, variant: int) -> "Sample | None":
        check = next((check for check in replay.result.checks if check.key == key), None)
        if check is None or check.stats is None or key not in replay.required or key not in replay.operand_hashes:
            return None
        return cls(variant, replay.operand_hashes[key], check, check.stats, replay.required[key])

    @property
    def need(self) -> RequiredTolerance:
        """With the margin. The elements give it more closely than the figures do, but only the figures hold a ratio."""
        if self.stats.nonfinite:
            return RequiredTolerance(math.inf)
        ratio = RATIO_RULE.error(self.stats)
        return self.measured_requirement if ratio is None else RequiredTolerance(min(ratio, LARGEST_RATIO) * MARGIN)


@dataclass
class Sampling:
    """The distinct inputs of one check, the run's own first."""

    against: Tolerance
    samples: list[Sample]
    # Inputs that took no part in sizing, on which the real comparator passed the proposal.
    held_out: set[tuple[str, str]] = field(default_factory=set)
    # The variants on which it did not.
    missed: list[int] = field(default_factory=list)
    _on_trial: Tolerance | None = None
    _passed_original: bool = False

    def is_new(self, sample: Sample) -> bool:
        return all(sample.operand_hashes != other.operand_hashes for other in self.samples)

    def add(self, sample: Sample | None) -> None:
        if sample and self.is_new(sample):
            self.samples.append(sample)

    def propose(self) -> Tolerance:
        """Starts a trial of the tolerance that the inputs so far ask for."""
        self._on_trial, self._passed_original, self.held_out, self.missed = self.proposal(), False, set(), []
        return self._on_trial

    def try_on(self, sample: Sample | None) -> None:
        """Takes the outcome of a replay under that tolerance."""
        if sample is None or (sample.input_index and len(self.samples) == 1):
            return
        if not sample.check.passed:
            self.missed.append(sample.input_index)
        elif sample.input_index == 0:
            self._passed_original = True
        elif self.is_new(sample):
            self.held_out.add(sample.operand_hashes)

    @property
    def confirmed(self) -> bool:
        return self._passed_original and not self.missed and self._on_trial == self.proposal()

    @property
    def one_sided(self) -> bool:
        """Only one operand follows the seed, as against a golden value."""
        return any(len({sample.operand_hashes[side] for sample in self.samples}) == 1 for side in (0, 1))

    @property
    def worst(self) -> Sample:
        """The input that sets the size."""
        finite = all(not sample.stats.nonfinite for sample in self.samples)
        by_rtol = finite and self._is_by_rtol(self.proposal())
        failing = [sample for sample in self.samples if not sample.check.passed] or self.samples
        return max(failing, key=lambda sample: sample.measured_requirement.relative if by_rtol else sample.need.plain)

    @property
    def odd(self) -> Sample:
        """An input that errs far more in proportion than the others, as under a rare bug. Else the run's own."""
        by_rtol = sorted(self.samples, key=lambda sample: sample.measured_requirement.relative)
        usual, most = by_rtol[len(by_rtol) // 2].measured_requirement.relative, by_rtol[-1]
        stands_out = (
            usual <= LARGEST_RTOL and most.measured_requirement.relative > STEADY * usual and not most.check.passed
        )
        if self.settled and errs_by_cancellation(by_rtol[len(by_rtol) // 2].stats):
            stands_out &= most.measured_requirement.relative >= 1  # Less than a wholly wrong element is chance there.
        return most if stands_out else self.samples[0]

    @property
    def settled(self) -> bool:
        """Whether the proposal stands well clear of the errors' scatter, and the last two inputs left it as it was."""
        samples, proposal = self.samples, self.proposal()
        if len(samples) < LEAST_INPUTS or any(sample.stats.nonfinite for sample in samples):
            return False
        if not proposal.looser_than(self.against):
            return True
        needs, elements = self._needs(), sum(sample.stats.total for sample in samples)
        if elements < LEAST_ELEMENTS or not 0 < min(needs) <= max(needs) < math.inf:
            return False
        logarithms = [math.log(need / MARGIN) for need in needs]
        clear = math.log(round_up(max(needs))) >= fmean(logarithms) + SETTLED_DEVIATIONS * stdev(logarithms)
        return clear and self.proposal(len(samples) - 2) == proposal

    @property
    def own_stands_for_the_worst(self) -> bool:
        """Whether sizing has settled, and the margin over the test's own input covers every other."""
        needs = self._needs()
        covered = max(needs) <= MARGIN * needs[0] and not self.samples[0].check.passed
        return covered and self.settled and not self.one_sided

    def _needs(self) -> list[float]:
        by_rtol = not any(sample.stats.nonfinite for sample in self.samples) and self._is_by_rtol(self.proposal())
        return [sample.need.relative if by_rtol else sample.need.plain for sample in self.samples]

    def _is_by_rtol(self, proposal: Tolerance) -> bool:
        return proposal.rtol > self.against.rtol and proposal.atol == self.against.atol

    def proposal(self, inputs: int | None = None) -> Tolerance:
        """On that many of the first inputs, or on all."""
        first, needs = self.samples[0], [sample.need for sample in self.samples[:inputs] if not sample.stats.nonfinite]
        relative = all(is_purely_relative(sample.check, self.against) for sample in self.samples[:inputs])
        return size(needs, self.against, first.stats, stay_relative=relative) or self.against
