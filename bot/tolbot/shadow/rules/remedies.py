"""Adds a remedy to a verdict: a cast that one side lacks, lines to widen, or a stable form.

Advice that can't be worked out, for lack of time or on an unusual operator, is left out. It never changes the verdict.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import torch
from msgspec.structs import replace

from tolbot.model.spans import Remedy
from tolbot.model.text import source_line
from tolbot.numerics.thresholds import MARGIN
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.cast_emulation import result_with_casts
from tolbot.shadow.analysis.missing_casts import Cast, MissingCast, missing_casts
from tolbot.shadow.analysis.remedy import SMALL_REMEDY, RemedySearch, fewest, listed, passes
from tolbot.shadow.analysis.stable_forms import stable_form
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.downcasts import dtype_before_final_casts
from tolbot.shadow.tape.ops import Line
from tolbot.tensors.dtypes import name_of


def with_remedy(verdict: Verdict, case: Case) -> Verdict:
    """Adds what would fix plain rounding or a mistaken dtype, if anything does."""
    if case.evidence.is_unquantized:  # No wider dtype removes a quantizer's error.
        return verdict
    if verdict.reason:  # A cast that may be a mistake is not one to copy.
        remedies = (for_a_fault(case, index) for index in case.contributing_sides)
        return replace(verdict, remedy=next(filter(None, remedies), None))
    remedy, actual = None, 1 - case.reference
    # `advice` already covers a wider reference.
    if actual in case.contributing_sides and (remedy := _search(case, actual).for_rounding(case.op_names.relative)):
        remedy = _with_stable_form(remedy, case, actual, None)
    if cast := _missing_cast(case):
        remedy = replace(cast, text=f"{cast.text} Or c{remedy.text[1:]}") if remedy else cast
    return replace(verdict, remedy=remedy)


def for_a_fault(case: Case, index: int, weights: torch.Tensor | None = None) -> Remedy | None:
    """Returns the remedy for a side that loses too much, at the elements that `weights` stress."""
    return _with_stable_form(_search(case, index).for_a_fault(case.op_names.relative), case, index, weights)


def _search(case: Case, index: int) -> RemedySearch:
    result = dtype_before_final_casts(case.evidence.sides[index], case.test_code)
    return RemedySearch(case.stability[index], result, case.overshoot)


def _with_stable_form(wider: Remedy | None, case: Case, index: int, weights: torch.Tensor | None) -> Remedy | None:
    with suppress(Exception):
        if wider and (form := stable_form(case.stability[index], weights)):
            where = _places(case, [form.line])
            return replace(wider, text=f"{wider.text} A stable form needs no wider dtype: {form.advice} at {where}.")
    return wider


def _missing_cast(case: Case) -> Remedy | None:
    """Finds the fewest of one side's casts with which the other side passes the check."""
    with suppress(Exception):
        found = [] if case.stored else missing_casts(case.evidence)
        for index in (case.reference, 1 - case.reference):
            lacking = [missing for missing in found if missing.cast.side != index]
            choices = list(dict.fromkeys((missing.cast, missing.line) for missing in lacking))
            if chosen := fewest(choices, partial(_passes_with, case, index, lacking), SMALL_REMEDY):
                return _cast_remedy(case, index, chosen, {m.operator for m in lacking if (m.cast, m.line) in chosen})
    return None


def _passes_with(case: Case, index: int, lacking: list[MissingCast], chosen: Collection[tuple[Cast, Line]]) -> bool:
    """Returns whether these casts halve the difference, and pass the check with a margin."""
    evidence = case.evidence
    casts = {missing.value: missing.cast.dtype for missing in lacking if (missing.cast, missing.line) in chosen}
    with suppress(RuntimeError, IndexError):
        gap = evidence.minus(result_with_casts(evidence, index, casts), evidence.real[1 - index]).abs()
        return passes(evidence, case.overshoot, gap * MARGIN, 2 / MARGIN)
    return False


def _cast_remedy(case: Case, index: int, chosen: list[tuple[Cast, Line]], operators: set[str]) -> Remedy:
    casts, lines = zip(*chosen, strict=True)
    made = listed([_describe(case, cast) for cast in dict.fromkeys(casts)])
    # Other operators give other last bits, so that on another input an element may round the other way.
    first, second = (Counter(op.name for op in ops if op.is_arithmetic) for ops in case.evidence.ops)
    after = f"after {listed([f'`{name}`' for name in sorted(operators)])} " if all(operators) else ""
    text = (
        f"Only {case.text(1 - index)} is cast {made}. Make the same cast (and back) in {case.text(index)}, {after}at "
        f"{_places(case, lines)}, and the check passes {'as it is' if first == second else 'on this input'}."
    )
    return Remedy(case.op_names.relative(lines[0][0]), lines[0][1], text, source_line(*lines[0]))


def _describe(case: Case, cast: Cast) -> str:
    inside = f" in `{cast.function}()`" if cast.function.isidentifier() else ""
    return f"to {name_of(cast.dtype)}{inside} at {_places(case, [cast.line])}"


def _places(case: Case, lines: Iterable[Line]) -> str:
    return listed([f"{case.op_names.relative(file)}:{line}" for file, line in dict.fromkeys(lines)])
