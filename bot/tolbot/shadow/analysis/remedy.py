"""Finds the fewest source lines that, run in a wider dtype, bring a check within its present tolerance."""

import linecache
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import torch

from tolbot.model.spans import Remedy
from tolbot.model.text import source_line
from tolbot.shadow.analysis.dataflow import OpRole
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.analysis.stability import EXACT, Stability
from tolbot.shadow.tape.ops import Line, Op
from tolbot.shadow.tape.trace import Node
from tolbot.tensors.dtypes import bits, name_of, round_to_dtype

T = TypeVar("T")
# A remedy for plain rounding is a small change: at most this many lines. One for a fault may take more.
SMALL_REMEDY, LARGEST_REMEDY = 3, 8
_ASSIGNED = re.compile(r"\s*([A-Za-z_][\w.]*)\s*[-+*/]?=(?!=)")


class RemedySearch:
    """Searches one side for lines to widen, by re-executing it with each choice of lines."""

    def __init__(self, stability: Stability, result: torch.dtype, overshoot: float | None) -> None:
        """Prepares the search. `result` is the dtype that the test receives.

        `overshoot` is how many times its limit the error is, for a check that sets no limit on each element.
        """
        self._evidence, self._index, self._stability = stability.evidence, stability.index, stability
        self._result, self._passes = result, partial(passes, self._evidence, overshoot)
        self._failure = norm_of(self._evidence.minus(*self._evidence.real))

    def for_rounding(self, relative: Callable[[str], str]) -> Remedy | None:
        """Finds a few 16-bit lines that carry most of the error. Autocast and a model's dtype are the test's choice."""
        narrow = (ref.dtype for op in self._evidence.ops[self._index] for ref in op.outputs)
        traced = any(self._evidence.interpreter.computes(op) and op.trace for op in self._evidence.ops[self._index])
        if not traced and min(map(bits, narrow), default=64) >= bits(torch.float32):
            return None
        if any(op.autocast or op.weight for op in self._evidence.ops[self._index] if op.traits.casts):
            return None
        # No line can fix the rounding of the final result.
        if not self._passes(self._gap_of(self._evidence.float64_results[self._index]), 2):
            return None
        lines = self._search(torch.float32, partial(self._passes, reduction=2), SMALL_REMEDY)
        return _remedy(lines, torch.float32, "the check passes as it is", relative) if lines else None

    def for_a_fault(self, relative: Callable[[str], str]) -> Remedy | None:
        """Finds the lines that make the check pass, or else those that remove most of the error."""
        dtypes = [dtype for dtype in (torch.float32, EXACT) if self._lines(dtype)]
        for dtype in dtypes:
            if lines := self._search(dtype, self._passes, LARGEST_REMEDY):
                return _remedy(lines, dtype, "the check passes as it is", relative)
        for dtype in dtypes:
            best = norm_of(self._gap(self._lines(dtype), dtype)).rms
            enough = max(2 * best, self._failure.rms / 100)
            lines = self._search(dtype, partial(_is_within, enough), 4 * LARGEST_REMEDY)
            if lines and enough < self._failure.rms:
                left = max(norm_of(self._gap(lines, dtype)).rms, self._failure.rms * 1e-9)
                return _remedy(lines, dtype, f"the error falls {format_amount(self._failure.rms / left)}×", relative)
        return None

    def _search(self, dtype: torch.dtype, enough: Callable[[torch.Tensor], bool], most: int) -> list[Line]:
        return fewest(self._lines(dtype), lambda lines: enough(self._gap(lines, dtype)), most)

    def _lines(self, dtype: torch.dtype) -> list[Line]:
        """Returns the lines that round to something narrower than `dtype`, other than quantizers."""
        narrower = (
            role for role in self._stability.dataflow.rounding_steps if role.dtype and bits(role.dtype) < bits(dtype)
        )
        return list(dict.fromkeys(role.line for role in narrower if role.line[0] and not _quantizes(role)))

    def _gap(self, lines: Collection[Line], dtype: torch.dtype) -> torch.Tensor:
        """Returns the absolute difference between the sides if these lines run in `dtype`."""
        evidence, roles, lines = self._evidence, self._stability.dataflow.roles, set(lines)

        def plan(step: Op | Node, own: torch.dtype) -> torch.dtype:
            return max(own, dtype, key=bits) if roles[step].line in lines and not _quantizes(roles[step]) else own

        # An operator that is not widened keeps its real internal error.
        inexact = (
            op for op in evidence.ops[self._index] if evidence.checker.check(op).internal_errors and not op.trace
        )
        config = RoundingConfig(
            "remedy", plan=plan, narrow_inputs=True, real_errors={op for op in inexact if roles[op].line not in lines}
        )
        return self._gap_of(evidence.run_side(self._index, config))

    def _gap_of(self, result: torch.Tensor) -> torch.Tensor:
        return self._evidence.minus(round_to_dtype(result, self._result), self._evidence.real[1 - self._index]).abs()


def passes(evidence: Evidence, overshoot: float | None, gap: torch.Tensor, reduction: float = 1.0) -> bool:
    """Returns whether this difference passes the check, and is at most the real one divided by `reduction`."""
    size, failure = norm_of(gap), norm_of(evidence.minus(*evidence.real))
    if overshoot:
        return size.within(failure.scaled(1 / max(overshoot, reduction)))
    return size.rms * reduction <= failure.rms and not bool((gap > evidence.limit).any())


def listed(parts: Sequence[str]) -> str:
    """Joins parts as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _quantizes(role: OpRole) -> bool:
    return role.dtype is not None and role.dtype.itemsize == 1


def _is_within(rms: float, gap: torch.Tensor) -> bool:
    return norm_of(gap).rms <= rms


def fewest(lines: Sequence[T], enough: Callable[[Collection[T]], bool], most: int) -> list[T]:
    """Finds a minimal set of lines that is enough, by dropping ever smaller groups while the rest is.

    It is empty if even all the lines are not enough, or if more than `most` remain.
    """
    kept, size = set(lines), -(-len(lines) // (most + 1))
    if not lines or not enough(kept):
        return []
    while True:
        left, needed = [line for line in lines if line in kept], 0
        for group in (left[start : start + size] for start in range(0, len(left), size)):
            if enough(kept.difference(group)):
                kept.difference_update(group)
            elif (needed := needed + 1) > most:
                return []
        if size == 1:
            return [line for line in lines if line in kept]
        size = -(-size // 2)


def _remedy(lines: Sequence[Line], dtype: torch.dtype, outcome: str, relative: Callable[[str], str]) -> Remedy:
    found = (_ASSIGNED.match(linecache.getline(*line)) for line in lines)
    names = [f"`{name[1]}`" if name else "the arithmetic" for name in found]
    places = [f"{relative(file)}:{line}" for file, line in lines]
    if len(lines) == 1:
        what = f"{names[0]} in {name_of(dtype)} at {places[0]}"
    else:
        parts = [f"{name} at {place}" for name, place in zip(names, places, strict=True)]
        what = f"{listed(parts)} in {name_of(dtype)}"
    text = f"Compute {what}, inputs included, and {outcome}."
    return Remedy(relative(lines[0][0]), lines[0][1], text, source_line(*lines[0]))
