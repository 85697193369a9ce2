"""Analyses each failing comparison of a test while the shadow records it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace as replace_fields
from functools import partial

import torch
from msgspec.structs import replace

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.watcher import Outcome
from tolbot.model.causes import Cause
from tolbot.model.checks import CheckKey
from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import NUMBERS_FROM_EACH
from tolbot.protocol.verdict import Verdict, because, graver
from tolbot.shadow.analysis.bound_differences import Difference
from tolbot.shadow.analysis.bound_operands import CallReader, CheckCall, joined
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analyzer import Analyzer
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.internals.modes import unobserved

Operands = tuple[torch.Tensor, torch.Tensor]


class Inspector:
    def __init__(
        self,
        recording: TapeRecorder,
        origins: CodeKinds,
        wanted: Collection[CheckKey] | None,
        seconds: float,
        unshadowed: Mapping[CheckKey, list[tuple[bool, Operands]]],
    ) -> None:
        """With no `wanted`, every check is.

        `unshadowed` holds the outcome and operands of each call, for checks that the shadow itself disturbs.
        """
        self.verdicts: dict[CheckKey, Verdict] = {}
        self._recording, self._wanted = recording, wanted
        self._unshadowed = {key: iter(calls) for key, calls in unshadowed.items()}
        self._naming = OpNames(origins.relative)
        self.analysis = Analyzer(recording, self._naming, seconds)
        self._rivals: dict[object, Verdict] = {}
        # The calls of checks that compare two numbers. A loop's are judged together, when the test has ended.
        self._waiting: dict[CheckKey, list[CheckCall]] = {}

    def __call__(self, outcome: Outcome) -> None:
        passed, true_operands = next(self._unshadowed.get(outcome.key, iter(())), (outcome.passed, None))
        comparison = outcome.comparison
        of_numbers = not any(getattr(value, "ndim", 0) for value in (comparison.actual, comparison.expected))
        if (passed and not (of_numbers or comparison.bound)) or not (comparison.bound or self._wants(outcome.key)):
            return
        if not passed:
            self._recording.settle()
        # A bound that is not wanted still ends a batch of its subtractions.
        passed = passed or not self._wants(outcome.key)
        call = self.analysis.attempt(lambda: CallReader(self._recording, outcome, passed).read(true_operands))
        if isinstance(call, CheckCall) and call.is_of_two_numbers:
            self._waiting.setdefault(outcome.key, []).append(call)
        elif not passed:
            self.take(outcome.key, self._judge(call) if isinstance(call, CheckCall) else call)

    def finish(self) -> None:
        """Judges the calls that wait. It is called while the record still runs."""
        for key, calls in self._waiting.items():
            if failing := [call for call in calls if not call.passed]:
                self._recording.settle()
                whole = self.analysis.attempt(partial(self._over_elements, calls)) if calls[1:] else None
                for call in [whole] if isinstance(whole, CheckCall) else failing:
                    self.take(key, self._judge(call))

    def take(self, key: CheckKey, verdict: Verdict) -> None:
        """Of one more call of a check, in this process or another. Among like verdicts, the worst call's counts."""
        earlier = self.verdicts.get(key, verdict)
        sizes = [v.reference_rms for v in (earlier, verdict) if v.reference_rms and not v.truth_is_zero]
        combined = graver(earlier, verdict)
        if (verdict.cause, verdict.reason) == (earlier.cause, earlier.reason) and verdict.max_abs > earlier.max_abs:
            # A later step of a loop may only inherit the difference, so the first place stays.
            combined = replace(verdict, parts_at=earlier.parts_at or verdict.parts_at)
        self.verdicts[key] = replace(combined, reference_rms=min(sizes), truth_is_zero=False) if sizes else combined

    def _wants(self, key: CheckKey) -> bool:
        return self._wanted is None or key in self._wanted

    def _over_elements(self, calls: list[CheckCall]) -> CheckCall | None:
        """Returns the calls as one if they walk over tensors. Results of separate computations are judged apart."""
        call = joined(calls)
        with unobserved():
            refs = self.analysis.refs(call.compared)
        sources = (op.reads for ref in refs for op in _behind_copies(ref))
        if any(NUMBERS_FROM_EACH * len(reads) > len(calls) for reads in sources):
            return None
        whole = replace_fields(call.compared, left=refs[0], right=refs[1])
        if call.differences:
            return replace_fields(call, unfolded=replace_fields(call.unfolded, differences=[whole]))
        return replace_fields(call, plain=whole)

    def _judge(self, call: CheckCall) -> Verdict:
        verdict = self.analysis.verdict(call, call.compared)
        if verdict.cause is Cause.LOGIC and call.compared.summed:
            verdict = self.analysis.verdict(call, call.plain)
        elif call.compared.selected and _accuses(verdict) and not _accuses(self.analysis.verdict(call, call.plain)):
            return _in_part(verdict)
        if not verdict.cause.is_rounding:
            return (
                verdict if call.unfolded.is_certain or not call.differences else self._unless_unanimous(call, verdict)
            )
        if call.unfolded.doubt:
            return because(
                Reason.OTHER_DIFFERENCE, f"the bound may cover more than rounding, since {call.unfolded.doubt}"
            )
        for rival in (one for one in call.differences[1:] if not one.is_zero):
            if not (other := self._of_rival(call, rival)).cause.is_rounding or other.reason:
                what = f"{self._place(rival)}, which is {other.cause}"
                return because(
                    Reason.OTHER_DIFFERENCE, f"this difference is rounding, but the bound may also cover {what}"
                )
        return verdict

    def _unless_unanimous(self, call: CheckCall, verdict: Verdict) -> Verdict:
        """One of several differences is at fault, but the figure may be another's."""
        if len(call.differences) == 1:
            return _in_part(verdict)
        if not any(self._of_rival(call, rival).cause.is_rounding for rival in call.differences[1:]):
            return verdict
        what = f"{self._place(call.compared)}, which is {verdict.cause}"
        return because(Reason.OTHER_DIFFERENCE, f"the bound may cover several differences, among them {what}")

    def _of_rival(self, call: CheckCall, rival: Difference) -> Verdict:
        key = rival.op or rival
        if key not in self._rivals:
            self._rivals[key] = self.analysis.verdict(call, rival)
        return self._rivals[key]

    def _place(self, difference: Difference) -> str:
        if difference.op:
            return self._naming.place(difference.op)
        file, line = difference.place or ("", 0)
        return f"the difference at {self._naming.relative(file)}:{line}"


def _accuses(verdict: Verdict) -> bool:
    return verdict.cause.rank < Cause.UNVERIFIED.rank


def _in_part(verdict: Verdict) -> Verdict:
    """The fault may lie where the test doesn't look, as in padding."""
    if not _accuses(verdict):
        return verdict
    found = f"the bound looks at a part of a difference. As a whole that is {verdict.cause}, and the part may not be"
    return because(Reason.OTHER_DIFFERENCE, f"{found}. Select the elements before subtracting them")


def _behind_copies(ref: Ref) -> Iterator[Op]:
    """Yields the step that gathered its values outside torch, if one did."""
    op = ref.version and ref.version.op
    op = op.reads[0].op if op and op.traits.casts and op.reads else op
    if op and isinstance(op.kernel, Gather):
        yield op
