"""Builds the entry that would make a failing check pass, with its evidence."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.entries import MEASURED_ON, Entry, Tolerance
from tolbot.numerics.criteria import criterion_of

# The statistics in an entry's evidence that drift is measured against.
ERROR_STATISTICS = ("max_abs", "rmse", "ratio")


def entry_for(judged: JudgedCheck, tolerance: Tolerance, reason: str) -> Entry:
    """Returns the narrowest entry for a check. It names the chip if it must, to override the check's current entry."""
    measured = evidence(judged) | ({MEASURED_ON: [judged.test.parameters]} if judged.test.parameters else {})
    entry = Entry.of(
        judged.scope.narrowest(), tolerance, reason=reason, replaces=judged.check.code_tolerance, evidence=measured
    )
    rival = judged.entry or judged.suspended
    if rival and rival.key != entry.key and rival.precedence >= entry.precedence:
        return replace(entry, chip=judged.scope.chip)
    return entry


def evidence(judged: JudgedCheck) -> dict[str, Any]:
    """Returns an entry's `evidence`: the check's statistics, and the software that they were measured with.

    The error is the greatest over all inputs tried, so that another seed doesn't look like drift.
    """
    stats, diagnosis, machine = judged.check.stats, judged.check.diagnosis, judged.results.run.machine
    spread = diagnosis.spread if diagnosis else []
    found: dict[str, Any] = {}
    if stats:
        found |= {"mismatched": stats.mismatched, "total": stats.total, "max_abs": stats.max_abs, "rmse": stats.rmse}
        criterion = criterion_of(judged.check)
        found[criterion.evidence_key] = max([criterion.error(stats) or 0.0, *spread])
    found["inputs"] = max(diagnosis.inputs if diagnosis else 0, 1)
    if machine:
        found |= {"torch": machine.torch, "driver": machine.driver, "cuda": machine.cuda, "cann": machine.cann}
    if judged.check.mode == "emulated-tf32":
        found["emulated"] = True
    return {
        name: float(f"{value:.3g}") if isinstance(value, float) else value
        for name, value in found.items()
        if value is not None and (not isinstance(value, float) or value < 1e300)
    }


def widest(entries: Sequence[Entry]) -> Entry:
    """Returns the first entry, with the largest tolerance components and error statistics of them all."""
    limits = {name: max(e.tolerance.fields().get(name, 0) for e in entries) for name in entries[0].tolerance.fields()}
    all_evidence = [entry.evidence or {} for entry in entries]
    worst = dict(max(all_evidence, key=lambda measured: measured.get("max_abs", 0)))
    worst |= {
        name: max(measured.get(name, 0) for measured in all_evidence) for name in ERROR_STATISTICS if name in worst
    }
    if measured_on := sorted({parameters for entry in entries for parameters in entry.measured_on or ()}):
        worst[MEASURED_ON] = measured_on
    return replace(entries[0], **limits, evidence=worst or None)
