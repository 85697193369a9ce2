"""Follows a NaN or an infinity back from a check's operand to the step that made it."""

import math
from collections.abc import Sequence

import torch

from tolbot.model.suspects import Suspect, merged
from tolbot.shadow.analysis.op_names import OpNames, operator_at_place, operator_of, place_of
from tolbot.shadow.analysis.stable_forms import SUBTRACT_THE_MAXIMUM
from tolbot.shadow.origins.elements import Element, Step, Steps, Stored
from tolbot.shadow.tape.ops import Kind, Op, Ref
from tolbot.tensors.dtypes import name_of, widened

EVIDENCE = "first-nonfinite"


def mismatched_element(refs: Sequence[Ref]) -> tuple[int, Stored] | None:
    """Returns a side and a non-finite element of it that fails the check. One that the other side lacks comes first."""
    left, right = (_as_reals(widened(ref.real)) for ref in refs)
    differ = (left != right) & ~(left.isnan() & right.isnan())
    masks = [(0, left.isnan() & differ), (1, right.isnan() & differ), (0, left.isinf() & differ)]
    for side, mask in (*masks, (1, right.isinf() & differ), (0, left.isnan())):
        if (version := refs[side].version) and mask.any():
            positions = _as_reals(refs[side].view(torch.arange(version.length, dtype=torch.float64))).abs()
            return side, Stored(version, int(positions.expand(mask.shape)[mask][0]))
    return None


def _as_reals(values: torch.Tensor) -> torch.Tensor:
    """Returns the values with one more dimension, which holds the two parts of a complex number."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values[..., None]


class Origin:
    """The step where a non-finite element of an operand begins."""

    def __init__(self, steps: Steps, start: Stored) -> None:
        self._element: Element = start
        self._step: Step | None = None
        # The step that turns the origin's infinity into a NaN, if one does.
        self._to_nan: Step | None = None
        pending: list[tuple[Element, Step | None, Step | None]] = [(start, None, None)]
        seen = set[Element]()
        while pending:
            element, later, to_nan = pending.pop()
            if element in seen:
                continue
            seen.add(element)
            step = steps.back(element)
            if later and math.isnan(later.value) and math.isinf(step.value):
                to_nan = later
            pending += ((cause, step, to_nan) for cause in reversed(step.causes))
            if step.causes:
                continue
            if not step.given or math.isnan(step.value):
                self._element, self._step, self._to_nan = element, step, to_nan
                return
            if not self._step:  # A mask is no fault, so it counts only if no computed infinity has a part.
                self._element, self._step = element, to_nan or step

    @property
    def is_uninitialised(self) -> bool:
        return self._step is not None and self._step.op.kind is Kind.EMPTY

    def suspects(self, names: OpNames, operand: str) -> list[Suspect]:
        """Returns the origin's line, and then the line where its infinity becomes a NaN."""
        step, element = self._step, self._element
        if step is None:
            return []
        op, what = step.op, "NaN" if math.isnan(step.value) else "infinity"
        reaches = f"the {what} that {'leads to NaN in' if self._to_nan else 'reaches'} {operand}"

        def at(op: Op | None, text: str, step: Step | None = None) -> list[Suspect]:
            line = (step.node.file, step.node.line) if step and step.node and step.node.file else op and place_of(op)
            return [names.suspect(op, line, EVIDENCE, text)] if op and line else []

        if self.is_uninitialised and isinstance(element, Stored):
            launch = element.skipped_by
            skips = (
                f"{launch and operator_of(launch)} at {{place}} writes only part of its output, and the rest reaches"
            )
            unwritten = f"Memory that is allocated at {{place}} reaches {operand} with no recorded write."
            return merged(at(launch, f"{skips} {operand} uninitialised."), at(op, unwritten))
        if step.opaque and _may_pass_on(op):
            return []
        if step.opaque and op.code is None:
            first = at(op, f"A step that tolbot cannot see leaves {reaches} in the tensor from {{place}}.")
        elif step.opaque:
            first = at(op, f"{_subject(step)}, whose steps tolbot cannot follow, gives {reaches}.")
        elif op.kind is Kind.DATA and op.code is None and isinstance(element, Stored):
            first = at(
                element.reader, f"Data that is older than the test already holds {reaches}, as read at {{place}}."
            )
        elif step.given and not step.causes:
            first = at(op, f"The data or the constant at {{place}} already holds {reaches}.", step)
        else:
            how = f"overflows {name_of(step.overflows)}, and so makes" if step.overflows else "is the first to make"
            why = ", from an infinity that is a constant or data" if step.causes else ""
            first = at(op, f"{_subject(step)} {how} {reaches}{why}.{_advice(step)}", step)
        then = self._to_nan
        second = at(then.op, f"{_subject(then)} turns that infinity into a NaN.", then) if then else []
        return merged(first, second) if first else []


def _subject(step: Step) -> str:
    return f"A step of `{step.op.name}` at {{place}}" if step.node else operator_at_place(step.op)


def _advice(step: Step) -> str:
    """Returns a sentence with the stable form, if the step is an exponential that overflows."""
    overflows = (step.node or step.op).name in ("exp", "exp2") and math.isinf(step.value) and not step.causes
    return f" In a softmax or a log-sum-exp, {SUBTRACT_THE_MAXIMUM}." if overflows else ""


def _may_pass_on(op: Op) -> bool:
    """Returns whether an operator's inputs hold a NaN or an infinity that isn't like a mask or an unwritten output."""
    inputs = (read.real.float() for read in op.reads if read.op.kind is not Kind.EMPTY)
    return any(bool((flat.isnan() | flat.isposinf()).any()) for flat in inputs)
