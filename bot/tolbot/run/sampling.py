"""The inputs that one check was tried on, and the tolerance that they require."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean, stdev

from msgspec import structs

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RATIO_RULE, RequiredTolerance
from tolbot.numerics.sizing import is_purely_relative, round_up, shows_cancellation, size_tolerance
from tolbot.numerics.thresholds import (
    EARLY_STOP_CONFIRMING_INPUTS,
    EARLY_STOP_ELEMENTS,
    EARLY_STOP_INPUTS,
    EARLY_STOP_SIGMAS,
    MARGIN,
    MASK_VALUE_RATIO,
    MAX_RTOL,
    MAX_RTOL_SPREAD,
    MAX_TOLERANCE_SHARE,
)
from tolbot.protocol.replays import Replay

# Against an exact reference the ratio is infinite, which JSON can't hold.
LARGEST_RATIO = 1e9


@dataclass(frozen=True)
class Sample:
    """The measurements of one check on one input."""

    input_index: int
    operand_hashes: tuple[str, str]
    check: Check
    stats: Stats
    measured_requirement: RequiredTolerance

    @classmethod
    def of(cls, replay: Replay, key: CheckKey, input_index: int) -> "Sample | None":
        """Returns what a replay measured for a check, or None if it didn't measure that check."""
        check = next((check for check in replay.result.checks if check.key == key), None)
        if check is None or check.stats is None or key not in replay.required or key not in replay.operand_hashes:
            return None
        return cls(input_index, replay.operand_hashes[key], check, check.stats, replay.required[key])

    def renumbered(self, input_index: int) -> "Sample":
        return replace(self, input_index=input_index)

    @property
    def required(self) -> RequiredTolerance:
        """Returns the tolerance that this input requires, margin included.

        The one measured on the elements is tighter than the statistics would give, but only the statistics hold the
        ratio rule's multiplier.
        """
        if self.stats.nonfinite:
            return RequiredTolerance(math.inf)
        ratio = RATIO_RULE.error(self.stats)
        return self.measured_requirement if ratio is None else RequiredTolerance(min(ratio, LARGEST_RATIO) * MARGIN)


@dataclass
class Sampling:
    """The samples of one check on distinct inputs, the run's own first, and the trial of a tolerance for them."""

    against: Tolerance
    samples: list[Sample]
    # Inputs that took no part in sizing, on which the real comparator passed the proposal.
    held_out: set[tuple[str, str]] = field(default_factory=set)
    # The indices of the inputs on which it did not.
    missed: list[int] = field(default_factory=list)
    has_stored_operand: bool = False
    # The true result's RMS on the run's own input, without mask values.
    reference_rms: float | None = None
    _trial_tolerance: Tolerance | None = None
    _passed_original: bool = False

    def is_new(self, sample: Sample) -> bool:
        return all(sample.operand_hashes != other.operand_hashes for other in self.samples)

    def add(self, sample: Sample | None) -> None:
        if sample and self.is_new(sample):
            self.samples.append(sample)

    def start_trial(self) -> Tolerance:
        """Starts a trial of the tolerance that the inputs so far require, and returns that tolerance."""
        self._trial_tolerance, self._passed_original, self.held_out, self.missed = self.proposal(), False, set(), []
        return self._trial_tolerance

    def record_trial(self, sample: Sample | None) -> None:
        """Records the outcome of one replay under the tolerance on trial."""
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
        """Returns whether the current proposal passed its trial, on the run's own input and on every other."""
        return self._passed_original and not self.missed and self._trial_tolerance == self.proposal()

    @property
    def one_sided(self) -> bool:
        """Returns whether an operand is the same in every sample, as a golden value is."""
        hashes = ({sample.operand_hashes[side] for sample in self.samples} for side in (0, 1))
        return self.has_stored_operand or any(len(distinct) == 1 for distinct in hashes)

    @property
    def worst(self) -> Sample:
        """Returns the sample that requires the largest tolerance, and so sets the size."""
        finite = all(not sample.stats.nonfinite for sample in self.samples)
        by_rtol = finite and self._is_by_rtol(self.proposal())
        failing = [sample for sample in self.samples if not sample.check.passed] or self.samples
        return max(
            failing, key=lambda sample: sample.measured_requirement.relative if by_rtol else sample.required.primary
        )

    @property
    def outlier(self) -> Sample:
        """Returns a sample whose relative error far exceeds the others', as under a rare bug, or else the run's own."""
        by_rtol = sorted(self.samples, key=lambda sample: sample.measured_requirement.relative)
        median, worst = by_rtol[len(by_rtol) // 2].measured_requirement.relative, by_rtol[-1]
        stands_out = (
            median <= MAX_RTOL
            and worst.measured_requirement.relative > MAX_RTOL_SPREAD * median
            and not worst.check.passed
        )
        if self.settled and shows_cancellation(by_rtol[len(by_rtol) // 2].stats):
            stands_out &= worst.measured_requirement.relative >= 1  # Where terms cancel, anything less may be rounding.
        return worst if stands_out else self.samples[0]

    @property
    def settled(self) -> bool:
        """Returns whether sizing may stop early.

        It may if the proposal is well above the scatter of the errors, and the last inputs didn't change it.
        """
        samples, proposal = self.samples, self.proposal()
        if len(samples) < EARLY_STOP_INPUTS or any(sample.stats.nonfinite for sample in samples):
            return False
        if not proposal.looser_than(self.against):
            return True
        requirements, elements = self._requirements(), sum(sample.stats.total for sample in samples)
        if elements < EARLY_STOP_ELEMENTS or not 0 < min(requirements) <= max(requirements) < math.inf:
            return False
        logarithms = [math.log(requirement / MARGIN) for requirement in requirements]
        clear = math.log(round_up(max(requirements))) >= fmean(logarithms) + EARLY_STOP_SIGMAS * stdev(logarithms)
        return clear and self.proposal(len(samples) - EARLY_STOP_CONFIRMING_INPUTS) == proposal

    @property
    def input_counts(self) -> tuple[int, int]:
        """Returns on how many inputs the proposal was sized, and on how many others it held."""
        if self.confirmed and self.settled and not self.held_out:
            return len(self.samples) - EARLY_STOP_CONFIRMING_INPUTS, EARLY_STOP_CONFIRMING_INPUTS
        return len(self.samples), len(self.held_out)

    @property
    def own_input_covers_worst(self) -> bool:
        """Returns whether sizing has settled, and the margin over the test's own input covers every other input."""
        requirements = self._requirements()
        covered = max(requirements) <= MARGIN * requirements[0] and not self.samples[0].check.passed
        return covered and self.settled and not self.one_sided

    def _requirements(self) -> list[float]:
        """Returns what each sample requires of the component that the proposal raises."""
        by_rtol = not any(sample.stats.nonfinite for sample in self.samples) and self._is_by_rtol(self.proposal())
        return [sample.required.relative if by_rtol else sample.required.primary for sample in self.samples]

    def _is_by_rtol(self, proposal: Tolerance) -> bool:
        """Returns whether the proposal raises `rtol` alone."""
        return proposal.rtol > self.against.rtol and proposal.atol == self.against.atol

    def proposal(self, inputs: int | None = None) -> Tolerance:
        """Returns the tolerance sized on all samples, or on the first `inputs` of them."""
        first, requirements = (
            self.samples[0],
            [sample.required for sample in self.samples[:inputs] if not sample.stats.nonfinite],
        )
        relative = all(is_purely_relative(sample.check, self.against) for sample in self.samples[:inputs])
        size = partial(size_tolerance, requirements, self.against, stay_relative=relative)
        proposal, rms = size(first.stats) or self.against, self.reference_rms
        # An `atol` for the rounding of mask values would pass anything in the other elements.
        if rms and MASK_VALUE_RATIO * rms < first.stats.expected_rms and proposal.atol > MAX_TOLERANCE_SHARE * rms:
            return size(structs.replace(first.stats, expected_rms=rms)) or proposal
        return proposal
