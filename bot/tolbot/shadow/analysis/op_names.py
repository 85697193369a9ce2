"""Formats operators, their source lines and numbers for messages."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch
from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.spans import Parting
from tolbot.model.suspects import Suspect
from tolbot.model.text import source_line
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.unseen_calls import call_that_fills
from tolbot.shadow.tape.ops import Line, Op
from tolbot.tensors.chunks import unravel


class OpNames:
    """Names operators and their source lines. `relative` shortens a file's path for display."""

    def __init__(self, relative: Callable[[str], str]) -> None:
        self.relative = relative

    def describe(self, op: Op) -> str:
        """Returns the operator's name, followed by its file and line if they are known."""
        name, location = operator_of(op), self._location(op)
        return f"{name} ({location})" if location else name

    def blame(self, verdict: Verdict, op: Op | None) -> Verdict:
        """Returns the verdict with this operator and its location filled in."""
        if op is None:
            return verdict
        verdict = replace(verdict, operator=_operator(op), location=self._location(op), parts_at=None)
        if verdict.cause is Cause.EXCESS:
            verdict.parts_at = self.divergence_at(op)
            with suppress(Exception):  # It reads the project's source. A failure takes nothing from the verdict.
                verdict.suspects = self._kernel_call(op)
        return verdict

    def divergence_at(self, op: Op | None) -> Parting | None:
        """Returns the operator's module, file and line for `parts_at`, or None if it has no line."""
        known = op and _with_a_line(op)
        if not known or not known.code:
            return None
        return Parting(known.modules and module_path(*known.modules), self.relative(known.code.co_filename), known.line)

    def suspect(self, op: Op, line: Line, evidence: str, text: str) -> Suspect:
        """Returns a suspect at a line of `op`, or of a step inside it. In `text`, `{place}` stands for that line."""
        file, module = self.relative(line[0]), op.modules and module_path(*op.modules)
        place = f"{file}:{line[1]}{f' (module `{module}`)' if module else ''}"
        return Suspect(file, line[1], module, evidence, text.replace("{place}", place), source_line(*line))

    def _kernel_call(self, op: Op) -> list[Suspect]:
        """Returns the call of a kernel that has too much error, or else the line that made the tensor that it wrote."""
        if op.kernel:
            text = f"The call of {operator_at_place(op)} has more error than rounding explains."
        elif op.code:
            text = "The result that has more error than rounding explains enters torch at {place}."
        elif place_of(op) == _with_a_line(op).place:
            text = "The kernel that has more error than rounding explains writes the tensor that is made at {place}."
        else:
            text = "The tensor that has more error than rounding explains is passed to a call at {place}."
        line, call = place_of(op), _with_a_line(op).project_call
        through = f"The call at {{place}} leads to {self.describe(op)}, which has more error than rounding explains."
        places = (call, through), (line, text)
        return [self.suspect(op, place, "kernel-call", words) for place, words in places if place]

    def _location(self, op: Op) -> str | None:
        known = _with_a_line(op)
        return f"{self.relative(known.code.co_filename)}:{known.line}" if known.code else None


def operator_of(op: Op) -> str:
    """Returns the operator's name for a message."""
    return f"`{op.kernel.name}`" if op.kernel else op.name


def operator_at_place(op: Op) -> str:
    """Returns the operator's name and where it runs, as the subject of a suspect's text."""
    return f"{operator_of(op)} {'in the backward pass of' if op.forward else 'at'} {{place}}"


def place_of(op: Op) -> Line | None:
    """Returns the operator's line. For an unseen write it is the call that gets the buffer, or else the buffer's."""
    known = _with_a_line(op)
    if not known.place or not os.path.isfile(known.place[0]):  # Generated code has no file.
        return None
    return known.place if known is op else call_that_fills(known.place) or known.place


def module_path(outer: torch.nn.Module, inner: torch.nn.Module) -> str | None:
    """Returns the name of `inner` in `outer.named_modules()`, or None if it has none."""
    return next((name for name, module in outer.named_modules() if module is inner), None) or None


def format_amount(value: float) -> str:
    """Formats a number: whole from 10 up to a million, and otherwise to two significant digits."""
    return f"{value:,.0f}" if 10 <= value < 1e6 else f"{value:.2g}"


def format_index(index: int, shape: tuple[int, ...]) -> str:
    """Formats a flat index as a subscript, such as `[2, 7]`."""
    return f"[{', '.join(map(str, unravel(index, shape)))}]"


def _with_a_line(op: Op) -> Op:
    """Returns the operator whose line to show. An unseen write has no line, so the one that made its buffer is used."""
    return op.reads[0].op if op.code is None and op.reads else op


def _operator(op: Op) -> str:
    return op.kernel.name if op.kernel else op.name
