"""Gives the verdict on one pair of compared values, within the time and memory budgets."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from msgspec.structs import replace

from tolbot.capture.watcher import Outcome
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because, more_severe
from tolbot.shadow.analysis import operands
from tolbot.shadow.analysis.bound_differences import Difference
from tolbot.shadow.analysis.bound_operands import CheckCall
from tolbot.shadow.analysis.bound_tolerance import elementwise_tolerance, is_greatest_difference
from tolbot.shadow.analysis.chosen_operands import ChosenOperands, read_choices
from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.locator import FaultLocator
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.input_boundary import InputBoundary, Question
from tolbot.shadow.rules.order import verdict_of
from tolbot.shadow.rules.ties import Ties
from tolbot.shadow.tape import imported_values, weights
from tolbot.shadow.tape.budget import OverBudgetError
from tolbot.shadow.tape.exported_integers import ExportedIntegers
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Ref, in_order
from tolbot.shadow.tape.recorder import OUT_OF_MEMORY, TapeRecorder
from tolbot.tensors.dtypes import widened
from tolbot.tensors.internals.modes import unobserved

T = TypeVar("T")


class Analyzer:
    """The analysis of the comparisons on one tape. They share one deadline and one cache of op checks."""

    def __init__(self, recording: TapeRecorder, op_names: OpNames, seconds: float) -> None:
        # Whether just one side used tensors, other than weights, that were made before the tape began.
        self.used_earlier_data = False
        # The verdicts whose line can be sought, with what that takes. The caller clears it.
        self.faults: list[tuple[Verdict, Fault]] = []
        self._recording, self._op_names, self.deadline = recording, op_names, time.monotonic() + seconds
        self._checker = OpChecker(recording.storages.budget)
        self._sampling_checker = OpChecker(recording.storages.budget, allow_sampled=True)
        case_of = partial(self._case, self._checker)
        self._ties = Ties(recording.storages, self._checker, op_names, self.deadline, case_of)

    def attempt(self, work: Callable[[], T]) -> T | Verdict:
        """Returns the result of `work`, or an unverified verdict if recording failed or `work` raises."""
        if self._recording.failure:
            return self._recording.failure
        try:
            return work()
        except OutOfTimeError:
            return because(Reason.OUT_OF_TIME, "the float64 analysis ran out of time (`diagnose-test-seconds`)")
        except (OverBudgetError, MemoryError):
            return OUT_OF_MEMORY
        except Exception as error:
            return because(
                Reason.REPLAY_FAILED, f"the float64 analysis failed ({type(error).__name__}: {str(error)[:160]})"
            )

    def verdict(self, call: CheckCall, difference: Difference) -> Verdict:
        """Returns the verdict on one of the differences that a call of a check compares."""
        with unobserved(), in_float64():
            return self.attempt(lambda: self._analyse(call, difference))

    def verdict_on_choices(self, outcome: Outcome) -> Verdict | None:
        """Returns the verdict on a call that compares tokens, indices or codes, or None for any other."""
        integers = self._recording.integers or ExportedIntegers(self._recording.storages.budget)
        with unobserved(), in_float64():
            chosen = self.attempt(lambda: read_choices(self._recording, integers, outcome))
            if not isinstance(chosen, ChosenOperands):
                return chosen
            verdict = replace(self.attempt(lambda: self._ties.verdict(chosen, outcome.site.functions)), of_choices=True)
            if case := self._ties.faulty_case:
                self._note_fault(case, verdict)
        return verdict

    def _analyse(self, call: CheckCall, difference: Difference) -> Verdict:
        refs = self.refs(difference)
        weights.link_weights(self._recording.storages, refs)
        texts = call.site.sides if difference is call.direct_operands else call.site.operands
        sides = [operands.Side.of(*pair) for pair in zip(texts, refs, strict=True)]
        own = sides[0].ops ^ sides[1].ops
        self.used_earlier_data |= any(op.is_earlier_data for op in own)
        stored_side = call.stored_side if difference is call.compared else None
        question = Question(sides, call.site.functions, *_limit_of(call, difference, refs), stored_side)
        return self._verdict_on_a_sample(question) or self._verdict_on_all(question)

    def _verdict_on_all(self, question: Question) -> Verdict:
        """Judges all elements. Where masks are rounded too, the other elements must also be rounding by themselves."""
        case = self._case(self._checker, question)
        verdict = self._verdict_of(case)
        if not (verdict.cause.is_rounding and case.evidence.includes_masks):
            return verdict
        del case  # Its float64 tensors would double the memory in use.
        unmasked = self._verdict_of(self._case(self._checker, question._replace(without_masks=True)))
        verdict.reference_rms = unmasked.reference_rms
        return more_severe(verdict, unmasked)

    def _verdict_of(self, case: Case) -> Verdict:
        verdict = verdict_of(case)
        self._note_fault(case, verdict)
        return verdict

    def _note_fault(self, case: Case, verdict: Verdict) -> None:
        if isinstance(fault := self.attempt(lambda: Fault.of(case, verdict)), Fault):
            self.faults.append((verdict, fault))

    def with_suspects(self, verdict: Verdict, fault: Fault, locator: FaultLocator) -> Verdict:
        """Adds the lines that may have caused a fault. A search that fails takes nothing from the verdict."""
        with unobserved(), in_float64():
            located = self.attempt(lambda: locator.with_suspects(verdict, fault))
        return located if located.reason is verdict.reason else verdict

    def _verdict_on_a_sample(self, question: Question) -> Verdict | None:
        """Judges a Triton launch that is too large to trace whole by those of its programs that were traced.

        A sample can show a fault but can't verify the launch, so this returns None for plain rounding.
        """
        own = in_order(question.sides[0].ops ^ question.sides[1].ops)
        sample = next(
            filter(None, (self._checker.check(op).sample for op in own if isinstance(op.kernel, TracedKernel))), None
        )
        case = self._case(self._sampling_checker, question) if sample else None
        if not case or case.evidence.is_empty or (verdict := self._verdict_of(case)).reason is None:
            return None
        verdict.explanation += f" The launch was analysed on {sample}."
        return verdict

    def _case(self, checker: OpChecker, question: Question) -> Case:
        return InputBoundary(self._recording, checker, question, self._op_names, self.deadline).case()

    def refs(self, difference: Difference, *, broadcast: bool = True) -> list[Ref]:
        """Returns both operands as tensors on the tape, of one shape if they are to `broadcast`."""
        storages, exported = self._recording.storages, self._recording.exported
        refs = [
            imported_values.stack_scalars(storages, exported, value)
            if isinstance(value, list)
            else imported_values.to_tape(storages, exported, value)
            for value in (difference.left, difference.right)
        ]
        if not broadcast:
            return refs
        shape = tuple(torch.broadcast_tensors(*(torch.empty(ref.size, device="meta") for ref in refs))[0].shape)
        return [operands.broadcast(ref, shape) for ref in refs]


def _limit_of(call: CheckCall, difference: Difference, refs: list[Ref]) -> tuple[Tolerance, float | None]:
    """Returns the tolerance in the operands' own unit, and the overshoot unless the limit holds for each element."""
    if difference is call.direct_operands:
        return call.tolerance, call.overshoot
    values = [widened(ref.real) for ref in refs]
    metric, limit = call.terms.upper_bound or (math.nan, torch.ones(()))
    overshoot = None if is_greatest_difference(metric, values, difference.adjustments) else call.overshoot
    return elementwise_tolerance(limit, values, difference.adjustments, overshoot), overshoot


@contextmanager
def in_float64() -> Iterator[None]:
    """Makes float64 the default dtype, which factories and type promotion follow, and hides warnings from the test."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_default_dtype(before)
