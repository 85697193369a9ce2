"""Puts the conclusion of a comparison with the base's code into words, and into the form that results store."""

import math
import os
from collections.abc import Sequence

from tolbot.model.against import BaseComparison
from tolbot.model.suspects import MAX_SUSPECTS, Suspect
from tolbot.model.text import printable, source_line
from tolbot.run.against.base_code import BaseCode
from tolbot.run.against.suspects import Lead, Link
from tolbot.run.against.verdict import Conclusion

# For each link: its evidence code, and the words after "The change at FILE:LINE".
_EVIDENCE = {
    Link.FEEDS_ANOTHER_VALUE: ("changed-value", "gives another value to the first step that differs"),
    Link.REMOVED: ("removed-step", "leaves out a step that the base has there"),
    Link.COMPUTES: ("changed-step", "computes the first value that differs"),
    Link.GAVE_ANOTHER_VALUE: (
        "changed-value",
        "gives another value than on the base, before the first step that differs",
    ),
    Link.CALLS: ("changed-step", "calls the layer that computes the first value that differs"),
    Link.LEADS_TO: ("changed-nearby", "leads to the first step that differs"),
    Link.COMPUTES_LATER: ("changed-nearby", "computes a later value that differs"),
    Link.RAN_BEFORE: ("changed-nearby", "ran before the first step that differs"),
}

# For the same mathematics: the code, and the words for a strong link and a weak one.
_LOSES = "lost-precision", "is less precise than", "may be less precise than"
_ROUNDS = "changed-rounding", "rounds differently from", "may round differently from"


def describe(conclusion: Conclusion, base: BaseCode) -> BaseComparison:
    explanation = _explanation(conclusion, base)
    return BaseComparison(
        commit=base.revision.commit,
        same_math=conclusion.same_math,
        explanation=f"{explanation} Today's test fails on that code too." if conclusion.fails_on_both else explanation,
        suspects=[_suspect(lead, conclusion, base) for lead in _worth_showing(conclusion.leads, base)],
        rounding=conclusion.rounding if math.isfinite(conclusion.rounding or 0) else None,
    )


def not_compared(commit: str, why: str) -> str:
    return printable(f"It could not be compared with the code of {commit[:7]}: {why}.")


def _explanation(conclusion: Conclusion, base: BaseCode) -> str:
    code, step, size = f"the code of {base.revision.commit[:7]}", conclusion.step, conclusion.size
    # Generated code, such as a compiler's, has no file to look at.
    has_a_line = step is not None and os.path.basename(step.file).endswith(".py")
    place = step and f"`{step.name}` ({base.shown(step.file)}:{step.line})"
    place = place if has_a_line else step and {"data": "a tensor from before the test"}.get(step.name, step.name)
    if conclusion.same_math is None:
        return not_compared(base.revision.commit, f"{conclusion.why} {place}" if place else conclusion.why)
    if conclusion.same_math:
        growth = f"{float(f'{size:.2g}'):,g}× as large" if size < 1e6 else "far larger"
        lost = f", but its rounding error is now {growth}" if size else ""
        return f"The float64 result is the same as with {code}{lost}."
    by = f"by a relative {size:.1g}" if size < math.inf else "in size"
    where = f", first at {place}" if has_a_line and not conclusion.leads else ""
    is_unexplained = not conclusion.leads or conclusion.leads[0].link >= Link.LEADS_TO
    data = ", ".join(printable(base.shown(path)) for path in base.changed_data[:3]) if is_unexplained else ""
    also = data and f" The change also edits {data}{' and other data' * (len(base.changed_data) > 3)}."
    return f"The mathematics has changed: the float64 result differs {by} from that of {code}{where}.{also}"


def _suspect(lead: Lead, conclusion: Conclusion, base: BaseCode) -> Suspect:
    evidence, words = _EVIDENCE[lead.link]
    if conclusion.same_math:
        code, does, may = _LOSES if conclusion.size else _ROUNDS
        evidence, words = (code, does) if lead.link < Link.LEADS_TO else (evidence, may)
        words += f" {base.revision.commit[:7]}"
    elif lead.link is not Link.REMOVED:
        words += " in float64"
    file = printable(base.shown(lead.path))
    text = f"The change at {file}:{lead.line} {words}."
    return Suspect(file, lead.line, lead.step.module, evidence, text, source_line(str(base.top / lead.path), lead.line))


def _worth_showing(leads: Sequence[Lead], base: BaseCode) -> list[Lead]:
    """Returns the best leads. Weak ones are left out beside a strong one, since a wrong pointer is worse than none."""
    if not (leads := [lead for lead in leads if lead.path in base.modules]):
        return []
    weakest = max(leads[0].link, Link.CALLS)
    return [lead for lead in leads if lead.link <= weakest][:MAX_SUSPECTS]
