"""The entry that would make a failing check pass, with its evidence."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.entries import MEASURED_ON, Entry, Tolerance
from tolbot.numerics.criteria import criterion_of

# The figures of an entry's evidence that drift is measured against.
ERROR_FIGURES = ("max_abs", "rmse", "ratio")


def entry_for(one: JudgedCheck, tolerance: Tolerance, reason: str) -> Entry:
    proof = evidence(one) | ({MEASURED_ON: [one.test.parameters]} if one.test.parameters else {})
    entry = Entry.of(one.scope.narrowest(), tolerance, reason=reason, replaces=one.check.code, evidence=proof)
    rival = one.entry or one.suspended
    if rival and rival.key != entry.key and rival.precedence >= entry.precedence:
        return replace(entry, chip=one.scope.chip)
    return entry


def evidence(one: JudgedCheck) -> dict[str, Any]:
    """The error is the greatest over all inputs tried, so that another seed doesn't read as drift."""
    stats, diagnosis, machine = one.check.stats, one.check.diagnosis, one.results.run.machine
    spread = diagnosis.spread if diagnosis else []
    found: dict[str, Any] = {}
    if stats:
        found |= {"mismatched": stats.mismatched, "total": stats.total, "max_abs": stats.max_abs, "rmse": stats.rmse}
        criterion = criterion_of(one.check)
        found[criterion.figure] = max([criterion.error(stats) or 0.0, *spread])
    found["inputs"] = max(diagnosis.inputs if diagnosis else 0, 1)
    if machine:
        found |= {"torch": machine.torch, "driver": machine.driver, "cuda": machine.cuda, "cann": machine.cann}
    if one.check.mode == "emulated-tf32":
        found["emulated"] = True
    return {
        name: float(f"{value:.3g}") if isinstance(value, float) else value
        for name, value in found.items()
        if value is not None and (not isinstance(value, float) or value < 1e300)
    }


def widest(entries: Sequence[Entry]) -> Entry:
    """The first entry, with the largest of each tolerance and error figure among them all."""
    limits = {name: max(e.tolerance.fields().get(name, 0) for e in entries) for name in entries[0].tolerance.fields()}
    proofs = [entry.evidence or {} for entry in entries]
    worst = dict(max(proofs, key=lambda proof: proof.get("max_abs", 0)))
    worst |= {name: max(proof.get(name, 0) for proof in proofs) for name in ERROR_FIGURES if name in worst}
    if measured_on := sorted({parameters for entry in entries for parameters in entry.measured_on or ()}):
        worst[MEASURED_ON] = measured_on
    return replace(entries[0], **limits, evidence=worst or None)
