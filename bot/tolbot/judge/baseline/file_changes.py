"""Finds loosenings in `tolerances.json` that no measured check shows: unmeasured entries, scopes, waivers, evidence."""

from collections.abc import Iterator, Sequence

from tolbot.judge.baseline.loosening import describe_loosening
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import ERROR_STATISTICS
from tolbot.model import patterns
from tolbot.model.causes import Cause
from tolbot.model.entries import MEASURED_ON, Entry, Scope, Tolerance
from tolbot.model.findings import Finding, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.stats import json_float
from tolbot.model.tolerances import FILE_NAME, Tolerances

_UNMEASURED = "It applies to no check that was measured."


def file_loosenings(
    head: Tolerances, base: Tolerances, tests: Sequence[JudgedTest], reported: Sequence[Finding]
) -> Iterator[Finding]:
    """Yields a `loosened` finding for each change to the file that may loosen something.

    `reported` are the findings of loosened checks. An entry that one of them names is not reported again.
    """
    was, now = {entry.key: entry for entry in base}, {entry.key: entry for entry in head}
    changed = [entry for entry in head if was.get(entry.key) != entry]
    removed = [entry for entry in base if entry.key not in now and not entry.waive]
    if not changed and not removed:
        return
    checks = [
        judged
        for judged_test in tests
        for judged in judged_test.checks
        if judged.check.governed and not judged.check.discarded
    ]
    # A new entry that is suspended affects no check now, but takes effect when the code's tolerance changes.
    measured = {judged.entry.key for judged in checks if judged.entry}
    measured |= {judged.suspended.key for judged in checks if judged.suspended} & was.keys()
    reported_keys = {finding.entry.key for finding in reported if finding.entry}
    narrower_entries = {new.key: old for old in removed for new in _same_kind(head, old) if _may_overlap(new, old)}
    for entry in changed:
        old, narrower = was.get(entry.key) or _covering(base, entry), narrower_entries.get(entry.key)
        if entry.waive:
            if not old:
                yield _finding(entry, None, None, f"A new entry waives `{entry.waive}` findings in this scope.")
        elif narrower and not old and not _is_tight(entry):
            yield _finding(
                entry, narrower, narrower.tolerance, f"Its scope has grown: it was {_describe(narrower.scope)}."
            )
        elif entry.key not in reported_keys and (finding := _changed_entry(entry, old, base, entry.key in measured)):
            yield finding
    if removed:
        yield from _removals(removed, head, base, checks, reported)


def _removals(
    removed: Sequence[Entry],
    head: Tolerances,
    base: Tolerances,
    checks: Sequence[JudgedCheck],
    reported: Sequence[Finding],
) -> Iterator[Finding]:
    """Yields a finding for each removed entry whose successor, a wider entry or else the code, may be looser.

    Where a measured check now uses the code's tolerance, that check reports any loosening itself.
    """
    reported_keys = {finding.previous_entry.key for finding in reported if finding.previous_entry}
    code_tolerances = {entry.key: entry.replaced for entry in removed}
    for judged in checks:
        _, governing, suspended = base.resolve(judged.scope, judged.check.code_tolerance, judged.test.parameters)
        if old := governing or suspended:
            code_tolerances[old.key] = old.replaced or judged.check.code_tolerance
            reported_keys.update(() if judged.entry else [old.key])
    for entry in removed:
        successor = _covering(head, entry)
        after = successor.tolerance if successor else code_tolerances[entry.key]
        if entry.key not in reported_keys and (not after or after.looser_than(entry.tolerance)):
            what = after or "the code's tolerance, which may be looser,"
            message = f"The entry is removed, and {what} takes over where no check was measured."
            yield _loosening_finding(entry, after, None, entry, entry.tolerance, message)


def _describe(scope: Scope) -> str:
    return ", ".join(field for field in scope if field)


def _changed_entry(entry: Entry, old: Entry | None, base: Tolerances, measured: bool) -> Finding | None:
    """Returns a finding if a new or changed entry may loosen something.

    `old` is the base's entry for its scope, and `measured` says whether it governs a measured check.
    """
    if old and entry.tolerance.looser_than(old.tolerance):
        why = "No measured check shows what it covers." if measured else _UNMEASURED
        return _finding(entry, old, old.tolerance, f"{describe_loosening(old.tolerance, entry.tolerance)}. {why}")
    if old and (raised := _raised_evidence(entry, old)):
        return _finding(entry, old, old.tolerance, f"Its evidence hides more drift: {raised}.")
    if old and not measured and _measured_on_loosens(entry, old):
        return _finding(entry, old, old.tolerance, f"Its `{MEASURED_ON}` names other parameters. {_UNMEASURED}")
    if measured or (old and old.replaced == entry.replaced):
        return None
    if old and (old.replaced is None or _is_tight(old)) and entry.replaced:
        return _finding(entry, old, old.tolerance, f"Its new `replaces` may suspend it. {_UNMEASURED}")
    if not _is_tight(entry):
        size = (
            f"{describe_loosening(entry.replaced, entry.tolerance)} than the code"
            if entry.replaced
            else "A new tolerance"
        )
        return _finding(entry, old, entry.replaced, f"{size}. {_UNMEASURED}")
    for other in base:
        outranked = not other.waive and entry.precedence > other.precedence and _may_overlap(entry, other)
        if outranked and entry.tolerance.looser_than(other.tolerance):
            return _finding(entry, other, other.tolerance, f"It overrides a tighter entry. {_UNMEASURED}")
    return None


def _finding(entry: Entry, old: Entry | None, previous: Tolerance | None, message: str) -> Finding:
    return _loosening_finding(entry, None if entry.waive else entry.tolerance, entry, old, previous, message)


def _loosening_finding(
    subject: Entry, new: Tolerance | None, entry: Entry | None, old: Entry | None, was: Tolerance | None, message: str
) -> Finding:
    limits = new.fields() if new else {}
    return Finding(
        id=finding_id(Cause.LOOSENED, FILE_NAME, *subject.identity),
        test=subject.test,
        check=subject.check,
        dtype=subject.dtype,
        cause=Cause.LOOSENED,
        reasons=[Reason.LOOSENED],
        message=message,
        file=FILE_NAME,
        atol=limits.get("atol"),
        rtol=limits.get("rtol"),
        multiplier=limits.get("multiplier"),
        growth=json_float(new.growth_from(was)) if new and was else None,
        previous=was,
        entry=entry,
        previous_entry=old,
    )


def _is_tight(entry: Entry) -> bool:
    """Returns whether the entry is no looser than the code's tolerance, as its `replaces` gives that.

    A false `replaces` would suspend the entry, so it can be trusted.
    """
    return entry.replaced is not None and not entry.tolerance.looser_than(entry.replaced)


def _measured_on_loosens(entry: Entry, old: Entry) -> bool:
    """Returns whether a change to `measured_on` loosens anything.

    A loose entry loosens by applying to more parameters, and a tight one by applying to fewer.
    """
    more, fewer = (old, entry) if _is_tight(entry) else (entry, old)
    return bool(fewer.measured_on) and not (more.measured_on and all(map(fewer.matches_parameters, more.measured_on)))


def _raised_evidence(entry: Entry, old: Entry) -> str | None:
    """Describes a change to the evidence that would let more drift pass, or returns None."""
    now, was = entry.evidence or {}, old.evidence or {}
    for name in ERROR_STATISTICS:
        if name in was and name not in now:
            return f"{name} is removed"
        if name in was and now[name] > was[name]:
            return f"{name} is raised from {was[name]:g} to {now[name]:g}"
    # Drift is measured against these in preference to `rmse`, so adding one can let more drift pass.
    added = [name for name in ("max_abs", "ratio") if name in now and name not in was]
    return f"{added[0]} is added" if added and "ratio" not in was and was.keys() & set(ERROR_STATISTICS) else None


def _same_kind(tolerances: Tolerances, entry: Entry) -> list[Entry]:
    """Returns the entries with the same waiver and tolerance rule that apply to all of this entry's tests."""
    found = tolerances.for_test(_as_text(entry.test))
    return [e for e in found if e.waive == entry.waive and e.tolerance.same_rule(entry.tolerance)]


def _covering(tolerances: Tolerances, entry: Entry) -> Entry | None:
    """Returns the entry of the same kind and of the highest precedence whose scope contains all of this one's."""
    scope = as_scope(entry)
    return max((e for e in _same_kind(tolerances, entry) if e.reaches(scope)), key=lambda e: e.precedence, default=None)


def as_scope(entry: Entry) -> Scope:
    """Returns a scope that only entries at least as wide as this one match."""
    check = entry.check and patterns.check_pattern(entry.check)
    return entry.scope._replace(test=_as_text(entry.test), check=check and _as_text(check))


def _as_text(pattern: str) -> str:
    """Returns text that only a pattern at least as wide matches: each wildcard becomes a character that no name has."""
    return "\0".join(patterns.pieces(pattern))


def _may_overlap(entry: Entry, other: Entry) -> bool:
    """Returns whether two scopes may share a check, judging each pattern by the text before its first wildcard."""
    pieces = (
        (patterns.pieces(mine), patterns.pieces(theirs))
        for mine, theirs in zip(entry.scope, other.scope, strict=True)
        if mine and theirs
    )
    return all(
        a == b or (len(a) > 1 and b[0].startswith(a[0])) or (len(b) > 1 and a[0].startswith(b[0])) for a, b in pieces
    )
