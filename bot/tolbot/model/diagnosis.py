"""The stored diagnosis of one check: its cause, where its error comes from, and the tolerance that would pass."""

from typing import Annotated

from msgspec import Meta, Struct

from tolbot.model.causes import Cause, Subject
from tolbot.model.entries import Amount, Tolerance
from tolbot.model.reasons import Reason, default_reason
from tolbot.model.spans import Parting, Remedy
from tolbot.model.stats import Count
from tolbot.model.suspects import Repair, Suspects


class ErrorAttribution(Struct, kw_only=True, omit_defaults=True):
    """How large each side's error is, where it comes from, and how to remove it."""

    # The RMS error of each side against float64, and the greatest absolute difference in ulps.
    actual_error: Amount | None = None
    reference_error: Amount | None = None
    ulps: Amount | None = None
    # The true result's RMS (in a loop, the least over the failing calls), and whether that result is zero.
    reference_rms: Amount | None = None
    truth_is_zero: bool = False
    # The precision that explains the error, such as "bfloat16" or "TF32".
    precision: str | None = None
    # The operator that adds the most error, and its "file:line".
    operator: str | None = None
    location: str | None = None
    # The fewest lines that, run in higher precision, make the check pass `against`.
    remedy: Remedy | None = None
    # Where the two sides first differ.
    parts_at: Parting | None = None
    suspects: Suspects = []
    repair: Repair | None = None
    # Something else to do in place of a wider tolerance, or before one, such as a compiler fallback.
    advice: str | None = None
    fallbacks: list[str] = []
    # The operands are tokens, indices or codes, and the diagnosis is of the values that they were chosen from.
    of_choices: bool = False


class Diagnosis(ErrorAttribution, kw_only=True, omit_defaults=True):
    """What replays showed about a check that fails `against`, which is the tolerance in force or the base's.

    A diagnosis grants no offer; only the policy does.
    """

    cause: Cause
    explanation: str
    against: Tolerance
    # Plain strings, so that any release can read them. `reason_codes` gives them as `Reason` members.
    reasons: Annotated[list[str], Meta(max_length=32)] = []
    # The tolerance that would pass, and whether the real comparator did pass it.
    proposed: Tolerance | None = None
    confirmed: bool = False
    # It is rounding, but the runner vetoes `proposed` for its `reasons`: a candidate at most.
    withheld: bool = False
    # Distinct inputs used for sizing, and others on which the real comparator passed `proposed`.
    inputs: Count = 0
    confirmations: Count = 0
    # The greatest absolute difference (or required multiplier) on each distinct input, the test's own first.
    spread: Annotated[list[Amount], Meta(max_length=256)] = []
    # How many of those inputs fail `against`. A check can pass in the run and still fail on others.
    failing_inputs: Count = 0
    # The min peak: the least `expected.abs().max()` over those calls of a loop that an all-zero output would fail.
    faintest: Amount | None = None
    seconds: Amount = 0.0

    @property
    def reason_codes(self) -> list[Reason]:
        """Returns `reasons` as `Reason` members without repeats, or the cause's default where none was stored."""
        if self.reasons:
            return list(dict.fromkeys(map(Reason, self.reasons)))
        if self.cause.is_rounding:
            return [Reason.WITHHELD] if self.withheld else []
        return [default_reason(self.cause)] if self.cause.traits.subject is not Subject.AUDIT else [Reason.UNVERIFIED]

    @property
    def effective_cause(self) -> Cause:
        """Returns the cause to judge by: the worst of `cause` and the causes of the reason codes."""
        causes = (self.cause, *(code.cause for code in self.reason_codes))
        return min(causes, key=lambda cause: cause.rank)

    @property
    def true_result_is_zero(self) -> bool:
        """Returns whether the true result is zero. Results without `reference_rms` show that by errors with no ulps."""
        return self.truth_is_zero or (
            self.reference_rms is None and self.ulps is None and self.actual_error is not None
        )
