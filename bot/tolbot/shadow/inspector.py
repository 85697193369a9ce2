"""Analyses each failing comparison of a test while the shadow records it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace as replace_fields
from functools import partial

import torch
from msgspec.structs import replace

from tolbot.capture.recorder import why_exact
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.watcher import Outcome
from tolbot.model.causes import Cause
from tolbot.model.checks import CheckKey
from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import MIN_NUMBERS_PER_TENSOR
from tolbot.protocol.verdict import Verdict, because, more_severe
from tolbot.shadow.analysis.bound_differences import Difference
from tolbot.shadow.analysis.bound_operands import CallReader, CheckCall, merge_calls
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analyzer import Analyzer
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.locator import FaultLocator
from tolbot.shadow.tape.exported_integers import ExportedIntegers
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.internals.modes import unobserved

Operands = tuple[torch.Tensor, torch.Tensor]


class Inspector:
    """The listener that gives each failing check a verdict during a shadow replay."""

    def __init__(
        self,
        recording: TapeRecorder,
        code_kinds: CodeKinds,
        wanted: Collection[CheckKey] | None,
        seconds: float,
        unshadowed: Mapping[CheckKey, list[tuple[bool, Operands]]],
    ) -> None:
        """Prepares to judge the `wanted` checks, or every check if that is None.

        `unshadowed` is for checks whose values recording disturbs. It holds each call's outcome and operands from a
        plain replay.
        """
        self.verdicts: dict[CheckKey, Verdict] = {}
        self._recording, self._wanted = recording, wanted
        self._unshadowed = {key: iter(calls) for key, calls in unshadowed.items()}
        self._op_names, self._code_kinds = OpNames(code_kinds.relative), code_kinds
        self.analyzer = Analyzer(recording, self._op_names, seconds)
        # Verdicts on the other differences that a bound may cover.
        self._rivals: dict[object, Verdict] = {}
        # Calls that compare two numbers. Those of one loop are judged together, when the test has ended.
        self._deferred: dict[CheckKey, list[CheckCall]] = {}
        # The first call of each check and cause whose line can be sought. Later calls may only inherit the difference.
        self._faults: dict[tuple[CheckKey, Cause], Fault] = {}
        self._call_counts: Counter[CheckKey] = Counter()
        if wanted is None or any(dtype is None for _, dtype, _, _ in wanted):
            recording.integers = ExportedIntegers(recording.storages.budget)

    def __call__(self, outcome: Outcome) -> None:
        """Judges one call of a check if it failed. A call that compares two numbers is deferred to `finish`."""
        passed, true_operands = next(self._unshadowed.get(outcome.key, iter(())), (outcome.passed, None))
        comparison = outcome.comparison
        self._call_counts[outcome.key] += 1
        of_numbers = not any(getattr(value, "ndim", 0) for value in (comparison.actual, comparison.expected))
        if (passed and not (of_numbers or comparison.bound)) or not (comparison.bound or self._wants(outcome.key)):
            return
        if not passed:
            self._recording.prepare_for_analysis()
        if not comparison.bound and self._judges_choices(outcome, passed, true_operands):
            return
        # A bound that is not wanted is still read, so that its subtractions aren't attributed to the next one.
        passed = passed or not self._wants(outcome.key)
        call = self.analyzer.attempt(lambda: CallReader(self._recording, outcome, passed).read(true_operands))
        if isinstance(call, CheckCall) and call.is_of_two_numbers:
            self._deferred.setdefault(outcome.key, []).append(call)
        elif not passed:
            self._add_call(outcome.key, call)

    def finish(self, tries_edits: bool = True) -> None:
        """Judges the deferred calls, then seeks the line of each fault. The tape must still be recording."""
        for key, calls in self._deferred.items():
            if failing := [call for call in calls if not call.passed]:
                self._recording.prepare_for_analysis()
                whole = self.analyzer.attempt(partial(self._as_one_call, calls)) if calls[1:] else None
                for call in [whole] if isinstance(whole, CheckCall) else failing:
                    self._add_call(key, call)
        locator = FaultLocator(self._recording.storages.ops, self._code_kinds, self.analyzer.deadline, tries_edits)
        # A forward pass comes before the gradients that it spoils.
        for (key, cause), fault in sorted(
            self._faults.items(), key=lambda item: sum(len(s.ops) for s in item[1].sides)
        ):
            if self.verdicts[key].cause is cause:
                self._recording.prepare_for_analysis()
                counted = fault._replace(is_repeated=self._call_counts[key] > 1 and key not in self._deferred)
                self.verdicts[key] = self.analyzer.with_suspects(self.verdicts[key], counted, locator)

    def _judges_choices(self, outcome: Outcome, passed: bool, true_operands: Operands | None) -> bool:
        """Judges a call by the values that its tokens, indices or codes were chosen from. Returns whether it is done.

        A check that has a tolerance is done only if it is a tie, as one of float8 results after `.float()` may be.
        """
        is_exact = why_exact(outcome.comparison, outcome.resolution.tolerance) is not None
        is_exact &= self._wanted is not None or not outcome.comparison.inexact
        # The tape can't show the choices of a run whose bits differ.
        verdict = None if passed or true_operands else self.analyzer.verdict_on_choices(outcome)
        is_a_tie = verdict is not None and verdict.cause is Cause.TIE
        if is_exact and not passed:
            self.analyzer.used_earlier_data = True  # A cached fixture may have made the choice.
            self._add_call(outcome.key, verdict or because(Reason.EXACT, "No ranking or rounding chose the values"))
            # Later calls may have a fault that a tie in this one must not hide.
            outcome.goes_on = self._wanted is None or self.verdicts[outcome.key].cause is Cause.TIE
        elif verdict and is_a_tie:
            self._add_call(outcome.key, verdict)
        self.analyzer.faults.clear()
        return is_exact or is_a_tie

    def _add_call(self, key: CheckKey, call: CheckCall | Verdict) -> None:
        verdict = self._judge(call) if isinstance(call, CheckCall) else call
        for judged, fault in self.analyzer.faults:
            if judged is verdict:
                self._faults.setdefault((key, verdict.cause), fault)
        self.analyzer.faults.clear()
        self.add_verdict(key, verdict)

    def add_verdict(self, key: CheckKey, verdict: Verdict) -> None:
        """Merges in the verdict on one more call of a check, from this process or another.

        The more severe verdict stays. For the same cause and reason, it is that of the call with the larger difference.
        """
        earlier = self.verdicts.get(key, verdict)
        scales = [v.reference_rms for v in (earlier, verdict) if v.reference_rms and not v.truth_is_zero]
        combined = more_severe(earlier, verdict)
        if (verdict.cause, verdict.reason) == (earlier.cause, earlier.reason) and verdict.max_abs > earlier.max_abs:
            # A later step of a loop may only inherit the difference, so the first place stays.
            first = earlier if earlier.suspects or earlier.parts_at else verdict
            combined = replace(verdict, parts_at=first.parts_at, suspects=first.suspects, repair=first.repair)
        self.verdicts[key] = replace(combined, reference_rms=min(scales), truth_is_zero=False) if scales else combined

    def _wants(self, key: CheckKey) -> bool:
        return self._wanted is None or key in self._wanted

    def _as_one_call(self, calls: list[CheckCall]) -> CheckCall | None:
        """Joins calls that walk over the elements of tensors. Returns None for results of separate computations."""
        call = merge_calls(calls)
        with unobserved():
            refs = self.analyzer.refs(call.compared)
        sources = (op.reads for ref in refs for op in _gathers(ref))
        if any(MIN_NUMBERS_PER_TENSOR * len(reads) > len(calls) for reads in sources):
            return None
        whole = replace_fields(call.compared, left=refs[0], right=refs[1])
        if call.differences:
            return replace_fields(call, terms=replace_fields(call.terms, differences=[whole]))
        return replace_fields(call, direct_operands=whole)

    def _judge(self, call: CheckCall) -> Verdict:
        """Returns the verdict on one call, which is inconclusive if a bound may measure something else as well."""
        verdict = self.analyzer.verdict(call, call.compared)
        if verdict.cause is Cause.LOGIC and call.compared.summed:
            verdict = self.analyzer.verdict(call, call.direct_operands)
        elif (
            call.compared.selected
            and _finds_a_fault(verdict)
            and not _finds_a_fault(self.analyzer.verdict(call, call.direct_operands))
        ):
            return _for_a_partial_check(verdict)
        if not verdict.cause.is_rounding:
            return verdict if call.terms.is_certain or not call.differences else self._unless_unanimous(call, verdict)
        if call.terms.caveat:
            return because(
                Reason.OTHER_DIFFERENCE, f"the bound may cover more than rounding, since {call.terms.caveat}"
            )
        for rival in (difference for difference in call.differences[1:] if not difference.is_zero):
            if not (other := self._rival_verdict(call, rival)).cause.is_rounding or other.reason:
                what = f"{self._place(rival)}, whose cause is `{other.cause}`"
                return because(
                    Reason.OTHER_DIFFERENCE, f"this difference is rounding, but the bound may also cover {what}"
                )
        return verdict

    def _unless_unanimous(self, call: CheckCall, verdict: Verdict) -> Verdict:
        """Keeps a verdict other than rounding only if none of the bound's other differences is rounding.

        It isn't certain which difference the bound measures, so the one at fault may not be the one that fails it.
        """
        if len(call.differences) == 1:
            return _for_a_partial_check(verdict)
        if not any(self._rival_verdict(call, rival).cause.is_rounding for rival in call.differences[1:]):
            return verdict
        what = f"{self._place(call.compared)}, whose cause is `{verdict.cause}`"
        return because(Reason.OTHER_DIFFERENCE, f"the bound may cover several differences, among them {what}")

    def _rival_verdict(self, call: CheckCall, rival: Difference) -> Verdict:
        key = rival.op or rival
        if key not in self._rivals:
            self._rivals[key] = self.analyzer.verdict(call, rival)
        return self._rivals[key]

    def _place(self, difference: Difference) -> str:
        if difference.op:
            return self._op_names.describe(difference.op)
        file, line = difference.place or ("", 0)
        return f"the difference at {self._op_names.relative(file)}:{line}"


def _finds_a_fault(verdict: Verdict) -> bool:
    """Returns whether the cause is more severe than `unverified`."""
    return verdict.cause.rank < Cause.UNVERIFIED.rank


def _for_a_partial_check(verdict: Verdict) -> Verdict:
    """Turns a fault into `unverified`, since it may lie in elements that the test ignores, such as padding."""
    if not _finds_a_fault(verdict):
        return verdict
    message = (
        f"the bound checks only part of a difference. The cause for the whole difference is `{verdict.cause}`, "
        "but that may not hold for this part"
    )
    return because(Reason.OTHER_DIFFERENCE, f"{message}. Select the elements before subtracting them")


def _gathers(ref: Ref) -> Iterator[Op]:
    """Yields the step that gathered its values outside torch, if one did."""
    op = ref.version and ref.version.op
    op = op.reads[0].op if op and op.traits.casts and op.reads else op
    if op and isinstance(op.kernel, Gather):
        yield op
