"""Formats operators, their source lines and numbers for messages."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.spans import Parting
from tolbot.model.suspects import Suspect
from tolbot.model.text import source_line
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.tape.ops import Line, Op
from tolbot.tensors.chunks import unravel


class OpNames:
    """Names operators and their source lines. `relative` shortens a file's path for display."""

    def __init__(self, relative: Callable[[str], str]) -> None:
        self.relative = relative

    def describe(self, op: Op) -> str:
        """Returns the operator's name, followed by its file and line if they are known."""
        name = f"`{_operator(op)}`" if op.kernel else op.name
        location = self._location(op)
        return f"{name} ({location})" if location else name

    def blame(self, verdict: Verdict, op: Op | None) -> Verdict:
        """Returns the verdict with this operator and its location filled in."""
        if op is None:
            return verdict
        parts_at = self.divergence_at(op) if verdict.cause is Cause.EXCESS else None
        return replace(verdict, operator=_operator(op), location=self._location(op), parts_at=parts_at)

    def divergence_at(self, op: Op | None) -> Parting | None:
        """Returns the operator's module, file and line for `parts_at`, or None if it has no line."""
        known = op and _with_a_line(op)
        if not known or not known.code:
            return None
        return Parting(known.modules and module_path(*known.modules), self.relative(known.code.co_filename), known.line)

    def suspect(self, op: Op, line: Line, evidence: str, text: str) -> Suspect:
        """Returns a suspect at a line of `op`, or of a step inside it. In `text`, `{place}` stands for that line."""
        file, module = self.relative(line[0]), op.modules and module_path(*op.modules)
        place = f"{file}:{line[1]}{f' (`{module}`)' if module else ''}"
        return Suspect(file, line[1], module, evidence, text.replace("{place}", place), source_line(*line))

    def _location(self, op: Op) -> str | None:
        known = _with_a_line(op)
        return f"{self.relative(known.code.co_filename)}:{known.line}" if known.code else None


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
