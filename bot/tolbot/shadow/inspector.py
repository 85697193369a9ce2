"""Analyses each failing comparison of a test while the shadow records it."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from functools import partial
from typing import TypeVar

import torch
from msgspec.structs import replace

from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import Outcome
from tolbot.model.causes import Cause
from tolbot.model.checks import CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import NUMBERS_FROM_EACH
from tolbot.protocol.verdict import Verdict, because, graver
from tolbot.shadow.replay import operands
from tolbot.shadow.replay.allowance import elementwise, is_the_worst
from tolbot.shadow.replay.differences import Difference
from tolbot.shadow.replay.lanes import OutOfTimeError
from tolbot.shadow.replay.measured import Call, CallReader, joined
from tolbot.shadow.replay.naming import Naming
from tolbot.shadow.replay.vetting import Vetter
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.order import verdict_of
from tolbot.shadow.rules.reading import Question, Reading
from tolbot.shadow.tape import reentry, weights
from tolbot.shadow.tape.budget import OverBudgetError
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.kernels.kernel import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, in_order
from tolbot.shadow.tape.recording import OUT_OF_MEMORY, Recording
from tolbot.tensors.dtypes import widened
from tolbot.tensors.internals.modes import unobserved

T = TypeVar("T")
Operands = tuple[torch.Tensor, torch.Tensor]


class Inspector:
    def __init__(
        self,
        recording: Recording,
        origins: Origins,
        wanted: Collection[CheckKey] | None,
        seconds: float,
        unshadowed: Mapping[CheckKey, list[tuple[bool, Operands]]],
    ) -> None:
        """With no `wanted`, every check is.

        `unshadowed` holds the outcome and operands of each call, for checks that the shadow itself disturbs.
        """
        self.verdicts: dict[CheckKey, Verdict] = {}
        # Whether one side alone used values from before the record, other than weights.
        self.met_older_data = False
        self._recording, self._wanted = recording, wanted
        self._deadline = time.monotonic() + seconds
        self._unshadowed = {key: iter(calls) for key, calls in unshadowed.items()}
        self._vetter, self._naming = Vetter(recording.storages.budget), Naming(origins.relative)
        self._sampler = Vetter(recording.storages.budget, samples=True)
        self._rivals: dict[object, Verdict] = {}
        # The calls of checks that compare two numbers. A loop's are judged together, when the test has ended.
        self._waiting: dict[CheckKey, list[Call]] = {}

    def __call__(self, outcome: Outcome) -> None:
        passed, true_operands = next(self._unshadowed.get(outcome.key, iter(())), (outcome.passed, None))
        comparison = outcome.comparison
        of_numbers = not any(getattr(value, "ndim", 0) for value in (comparison.actual, comparison.expected))
        if (passed and not (of_numbers or comparison.bound)) or not (comparison.bound or self._wants(outcome.key)):
            return
        if not passed:
            self._recording.settle()
        # A bound that is not wanted still uses up its subtractions.
        passed = passed or not self._wants(outcome.key)
        call = self._attempt(lambda: CallReader(self._recording, outcome, passed).read(true_operands))
        if isinstance(call, Call) and call.is_of_two_numbers:
            self._waiting.setdefault(outcome.key, []).append(call)
        elif not passed:
            self.take(outcome.key, self._judge(call) if isinstance(call, Call) else call)

    def finish(self) -> None:
        """Judges the calls that wait. It is called while the record still runs."""
        for key, calls in self._waiting.items():
            if failing := [call for call in calls if not call.passed]:
                self._recording.settle()
                whole = self._attempt(partial(self._over_elements, calls)) if calls[1:] else None
                for call in [whole] if isinstance(whole, Call) else failing:
                    self.take(key, self._judge(call))

    def take(self, key: CheckKey, verdict: Verdict) -> None:
        """Of one more call of a check, in this process or another."""
        earlier = self.verdicts.get(key, verdict)
        sizes = [v.reference_rms for v in (earlier, verdict) if v.reference_rms and not v.truth_is_zero]
        combined = graver(earlier, verdict)
        self.verdicts[key] = replace(combined, reference_rms=min(sizes), truth_is_zero=False) if sizes else combined

    def _wants(self, key: CheckKey) -> bool:
        return self._wanted is None or key in self._wanted

    def _over_elements(self, calls: list[Call]) -> Call | None:
        """Returns the calls as one if they walk over tensors. Results of separate computations are judged apart."""
        call = joined(calls)
        with unobserved():
            refs = self._refs(call.compared)
        sources = (op.reads for ref in refs for op in _behind_copies(ref))
        if any(NUMBERS_FROM_EACH * len(reads) > len(calls) for reads in sources):
            return None
        whole = replace_fields(call.compared, left=refs[0], right=refs[1])
        return replace_fields(call, **{"differences": [whole]} if call.differences else {"plain": whole})

    def _judge(self, call: Call) -> Verdict:
        verdict = self._verdict(call, call.compared)
        if verdict.cause is Cause.LOGIC and call.compared.summed:
            verdict = self._verdict(call, call.plain)
        if not verdict.cause.is_rounding:
            return verdict if call.is_certain or not call.differences else self._unless_unanimous(call, verdict)
        if call.doubt:
            return because(Reason.OTHER_DIFFERENCE, f"the bound may cover more than rounding, since {call.doubt}")
        for rival in call.differences[1:]:
            if not (other := self._of_rival(call, rival)).cause.is_rounding or other.reason:
                what = f"{self._place(rival)}, which is {other.cause}"
                return because(
                    Reason.OTHER_DIFFERENCE, f"this difference is rounding, but the bound may also cover {what}"
                )
        return verdict

    def _unless_unanimous(self, call: Call, verdict: Verdict) -> Verdict:
        """One of several differences is at fault, but the figure may be another's."""
        if not any(self._of_rival(call, rival).cause.is_rounding for rival in call.differences[1:]):
            return verdict
        what = f"{self._place(call.compared)}, which is {verdict.cause}"
        return because(Reason.OTHER_DIFFERENCE, f"the bound may cover several differences, among them {what}")

    def _of_rival(self, call: Call, rival: Difference) -> Verdict:
        key = rival.op or rival
        if key not in self._rivals:
            self._rivals[key] = self._verdict(call, rival)
        return self._rivals[key]

    def _place(self, difference: Difference) -> str:
        if difference.op:
            return self._naming.place(difference.op)
        file, line = difference.place or ("", 0)
        return f"the difference at {self._naming.relative(file)}:{line}"

    def _attempt(self, work: Callable[[], T]) -> T | Verdict:
        if self._recording.trouble:
            return self._recording.trouble
        try:
            return work()
        except OutOfTimeError:
            return because(Reason.OUT_OF_TIME, "the float64 replay ran out of time (`diagnose-test-seconds`)")
        except (OverBudgetError, MemoryError):
            return OUT_OF_MEMORY
        except Exception as error:
            return because(
                Reason.REPLAY_FAILED, f"the float64 replay failed ({type(error).__name__}: {str(error)[:160]})"
            )

    def _verdict(self, call: Call, difference: Difference) -> Verdict:
        with unobserved(), _in_float64():
            return self._attempt(lambda: self._analyse(call, difference))

    def _analyse(self, call: Call, difference: Difference) -> Verdict:
        refs = self._refs(difference)
        weights.adopt(self._recording.storages, refs)
        texts = call.site.sides if difference is call.plain else call.site.operands
        sides = [operands.Side.of(*pair) for pair in zip(texts, refs, strict=True)]
        own = sides[0].ops ^ sides[1].ops
        self.met_older_data |= any(op.kind is Kind.DATA and not (op.code or op.weight) for op in own)
        question = Question(sides, call.site.functions, *_limit_of(call, difference, refs))
        return self._on_a_sample(question) or verdict_of(self._case(self._vetter, question))

    def _on_a_sample(self, question: Question) -> Verdict | None:
        """A launch that is too large to follow whole stays opaque, but some of its programs can still convict it."""
        own = in_order(question.sides[0].ops ^ question.sides[1].ops)
        sample = next(
            filter(None, (self._vetter.vet(op).sample for op in own if isinstance(op.kernel, TracedKernel))), None
        )
        case = self._case(self._sampler, question) if sample else None
        if not case or case.evidence.is_empty or (verdict := verdict_of(case)).reason is None:
            return None
        return replace(verdict, explanation=f"{verdict.explanation} The launch was followed in {sample}.")

    def _case(self, vetter: Vetter, question: Question) -> Case:
        return Reading(self._recording, vetter, question, self._naming, self._deadline).case()

    def _refs(self, difference: Difference) -> list[Ref]:
        storages, exits = self._recording.storages, self._recording.exits
        refs = [
            reentry.stacked(storages, exits, value)
            if isinstance(value, list)
            else reentry.to_tape(storages, exits, value)
            for value in (difference.left, difference.right)
        ]
        shape = tuple(torch.broadcast_tensors(*(torch.empty(ref.size, device="meta") for ref in refs))[0].shape)
        return [operands.broadcast(ref, shape) for ref in refs]


def _behind_copies(ref: Ref) -> Iterator[Op]:
    """Yields the step that gathered its values outside torch, if one did."""
    op = ref.version and ref.version.op
    op = op.reads[0].op if op and op.traits.casts and op.reads else op
    if op and isinstance(op.kernel, Gather):
        yield op


def _limit_of(call: Call, difference: Difference, refs: list[Ref]) -> tuple[Tolerance, float | None]:
    """Returns the tolerance in the operands' own unit, and the overshoot unless the limit holds for each element."""
    if difference is call.plain:
        return call.tolerance, call.overshoot
    values = [widened(ref.real) for ref in refs]
    figure, limit = call.ceiling or (math.nan, torch.ones(()))
    overshoot = None if is_the_worst(figure, values, difference.adjustments) else call.overshoot
    return elementwise(limit, values, difference.adjustments, overshoot), overshoot


@contextmanager
def _in_float64() -> Iterator[None]:
    """Factories and type promotion follow the default dtype. No replay may raise a warning in the test."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_default_dtype(before)
