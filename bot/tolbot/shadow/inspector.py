"""Analyses each failing comparison of a test while the shadow records it."""

import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from tolbot.capture.recorder import values_of
from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because, graver
from tolbot.shadow.replay import measured, operands
from tolbot.shadow.replay.lanes import OutOfTimeError
from tolbot.shadow.replay.naming import Naming
from tolbot.shadow.replay.vetting import Vetter
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.order import verdict_of
from tolbot.shadow.rules.reading import Reading
from tolbot.shadow.tape import weights
from tolbot.shadow.tape.budget import OverBudgetError
from tolbot.shadow.tape.kernels.kernel import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, in_order
from tolbot.shadow.tape.recording import OUT_OF_MEMORY, Recording
from tolbot.tensors.chunks import digest
from tolbot.tensors.conversion import as_tensor
from tolbot.tensors.internals.modes import unobserved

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
        self._recording, self._origins, self._wanted = recording, origins, wanted
        self._deadline = time.monotonic() + seconds
        self._unshadowed = {key: iter(calls) for key, calls in unshadowed.items()}
        self._vetter, self._naming = Vetter(recording.storages.budget), Naming(origins.relative)
        self._sampler = Vetter(recording.storages.budget, samples=True)
        self._overshoot: float | None = None
        self._rivals: dict[Op, Verdict] = {}

    def __call__(self, outcome: Outcome) -> None:
        passed, true_operands = next(self._unshadowed.get(outcome.key, iter(())), (outcome.passed, None))
        if passed or (self._wanted is not None and outcome.key not in self._wanted):
            return
        self._recording.settle()
        self._overshoot = measured.overshoot(outcome)
        outcome, rivals = measured.unfold(outcome, self._recording, self._origins)
        verdict = self._verdict(outcome, true_operands)
        if outcome.comparison.bound and verdict.cause.is_rounding:
            verdict = self._doubtful_rival(rivals) or verdict
        self.take(outcome.key, verdict)

    def take(self, key: CheckKey, verdict: Verdict) -> None:
        """Of one more call of a check, in this process or another."""
        earlier = self.verdicts.get(key, verdict)
        sizes = [v.reference_rms for v in (earlier, verdict) if v.reference_rms and not v.truth_is_zero]
        combined = graver(earlier, verdict)
        self.verdicts[key] = replace(combined, reference_rms=min(sizes), truth_is_zero=False) if sizes else combined

    def _doubtful_rival(self, rivals: Iterable[tuple[Op, Outcome]]) -> Verdict | None:
        for op, rival in rivals:
            if op not in self._rivals:
                self._rivals[op] = self._verdict(rival, None)
            if not (cause := self._rivals[op].cause).is_rounding:
                place = self._naming.place(op)
                return because(
                    Reason.OTHER_DIFFERENCE,
                    f"this difference is rounding, but the bound may also cover {place}, which is {cause}",
                )
        return None

    def _verdict(self, outcome: Outcome, true_operands: Operands | None) -> Verdict:
        if self._recording.trouble:
            return self._recording.trouble
        try:
            with unobserved(), _in_float64():
                refs = self._refs(outcome, true_operands)
                weights.adopt(self._recording.storages, refs)
                sides = [operands.Side.of(*pair) for pair in zip(outcome.site.sides, refs, strict=True)]
                own = sides[0].ops ^ sides[1].ops
                self.met_older_data |= any(op.kind is Kind.DATA and not (op.code or op.weight) for op in own)
                return self._on_a_sample(outcome, sides) or verdict_of(self._case(self._vetter, outcome, sides))
        except OutOfTimeError:
            return because(Reason.OUT_OF_TIME, "the float64 replay ran out of time (`diagnose-test-seconds`)")
        except (OverBudgetError, MemoryError):
            return OUT_OF_MEMORY
        except Exception as error:
            return because(
                Reason.REPLAY_FAILED, f"the float64 replay failed ({type(error).__name__}: {str(error)[:160]})"
            )

    def _on_a_sample(self, outcome: Outcome, sides: list[operands.Side]) -> Verdict | None:
        """A launch that is too large to follow whole stays opaque, but some of its programs can still convict it."""
        own = in_order(sides[0].ops ^ sides[1].ops)
        sample = next(
            filter(None, (self._vetter.vet(op).sample for op in own if isinstance(op.kernel, TracedKernel))), None
        )
        case = self._case(self._sampler, outcome, sides) if sample else None
        if not case or case.evidence.is_empty or (verdict := verdict_of(case)).reason is None:
            return None
        return replace(verdict, explanation=f"{verdict.explanation} The launch was followed in {sample}.")

    def _case(self, vetter: Vetter, outcome: Outcome, sides: list[operands.Side]) -> Case:
        return Reading(self._recording, vetter, outcome, sides, self._naming, self._deadline, self._overshoot).case()

    def _refs(self, outcome: Outcome, true_operands: Operands | None) -> list[Ref]:
        values = values_of(outcome.comparison)
        if values is None:
            raise TypeError("the operands hold no values")
        refs = []
        for index, operand in enumerate((outcome.comparison.actual, outcome.comparison.expected)):
            if true_operands and digest(true_operands[index]) != digest(values[index]):
                ref = self._recording.storages.source(
                    true_operands[index], Kind.OPAQUE, "a kernel that avoids the shadow"
                )
            else:
                plain = values[index] if isinstance(operand, torch.Tensor) else as_tensor(operand)
                ref = operands.find_operand(self._recording, operand, plain)
            refs.append(operands.broadcast(ref, tuple(values[index].shape)))
        return refs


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
