"""Loosening in `tolerances.json` that no measured check shows: unmeasured entries, scopes, waivers, evidence."""

from collections.abc import Iterator, Sequence

from tolbot.judge.baseline.loosening import how_much
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import ERROR_FIGURES
from tolbot.model import patterns
from tolbot.model.causes import Cause
from tolbot.model.entries import MEASURED_ON, Entry, Scope, Tolerance
from tolbot.model.findings import Finding, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.stats import figure
from tolbot.model.tolerances import FILE_NAME, Tolerances

_UNMEASURED = "It reaches no check that was measured."


def file_loosenings(
    head: Tolerances, base: Tolerances, tests: Sequence[JudgedTest], reported: Sequence[Finding]
) -> Iterator[Finding]:
    """`reported` are the loosened checks. An entry that one of them names is not reported again."""
    was, now = {entry.key: entry for entry in base}, {entry.key: entry for entry in head}
    changed = [entry for entry in head if was.get(entry.key) != entry]
    removed = [entry for entry in base if entry.key not in now and not entry.waive]
    if not changed and not removed:
        return
    checks = [one for judged in tests for one in judged.checks if one.check.governed and not one.check.discarded]
    # A new entry that is suspended shows in no check today, and wakes when the code's tolerance changes.
    measured = {one.entry.key for one in checks if one.entry}
    measured |= {one.suspended.key for one in checks if one.suspended} & was.keys()
    named = {finding.entry.key for finding in reported if finding.entry}
    origins = {new.key: old for old in removed for new in _alike(head, old) if _may_overlap(new, old)}
    for entry in changed:
        old, origin = was.get(entry.key) or _covering(base, entry), origins.get(entry.key)
        if entry.waive:
            if not old:
                yield _finding(entry, None, None, f"A new entry waives `{entry.waive}` findings in this scope.")
        elif origin and not old and not _is_tight(entry):
            yield _finding(entry, origin, origin.tolerance, f"Its scope has grown: it was {_describe(origin.scope)}.")
        elif entry.key not in named and (finding := _changed(entry, old, base, entry.key in measured)):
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
    """What takes over is a wider entry, or else the code. Where a measured check fell to the code, that check tells."""
    told = {finding.previous_entry.key for finding in reported if finding.previous_entry}
    codes = {entry.key: entry.replaced for entry in removed}
    for one in checks:
        _, governing, suspended = base.resolve(one.scope, one.check.code, one.test.parameters)
        if old := governing or suspended:
            codes[old.key] = old.replaced or one.check.code
            told.update(() if one.entry else [old.key])
    for entry in removed:
        heir = _covering(head, entry)
        after = heir.tolerance if heir else codes[entry.key]
        if entry.key not in told and (not after or after.looser_than(entry.tolerance)):
            what = after or "the code's tolerance, which may be looser,"
            message = f"The entry is removed, and {what} takes over where no check was measured."
            yield _about(entry, after, None, entry, entry.tolerance, message)


def _describe(scope: Scope) -> str:
    return ", ".join(field for field in scope if field)


def _changed(entry: Entry, old: Entry | None, base: Tolerances, measured: bool) -> Finding | None:
    if old and entry.tolerance.looser_than(old.tolerance):
        why = "No measured check shows what it covers." if measured else _UNMEASURED
        return _finding(entry, old, old.tolerance, f"{how_much(old.tolerance, entry.tolerance)}. {why}")
    if old and (raised := _raised_evidence(entry, old)):
        return _finding(entry, old, old.tolerance, f"Its evidence hides more drift: {raised}.")
    if old and not measured and _measured_on_loosens(entry, old):
        return _finding(entry, old, old.tolerance, f"Its `{MEASURED_ON}` names other parameters. {_UNMEASURED}")
    if measured or (old and old.replaced == entry.replaced):
        return None
    if old and (old.replaced is None or _is_tight(old)) and entry.replaced:
        return _finding(entry, old, old.tolerance, f"Its new `replaces` may suspend it. {_UNMEASURED}")
    if not _is_tight(entry):
        size = f"{how_much(entry.replaced, entry.tolerance)} than the code" if entry.replaced else "A new tolerance"
        return _finding(entry, old, entry.replaced, f"{size}. {_UNMEASURED}")
    for other in base:
        outranked = not other.waive and entry.precedence > other.precedence and _may_overlap(entry, other)
        if outranked and entry.tolerance.looser_than(other.tolerance):
            return _finding(entry, other, other.tolerance, f"It overrides a tighter entry. {_UNMEASURED}")
    return None


def _finding(entry: Entry, old: Entry | None, previous: Tolerance | None, message: str) -> Finding:
    return _about(entry, None if entry.waive else entry.tolerance, entry, old, previous, message)


def _about(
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
        growth=figure(new.growth_from(was)) if new and was else None,
        previous=was,
        entry=entry,
        previous_entry=old,
    )


def _is_tight(entry: Entry) -> bool:
    """A false `replaces` would suspend the entry, so it can be believed."""
    return entry.replaced is not None and not entry.tolerance.looser_than(entry.replaced)


def _measured_on_loosens(entry: Entry, old: Entry) -> bool:
    """A loose entry loosens by serving more parameters, and a tight one by serving fewer."""
    more, fewer = (old, entry) if _is_tight(entry) else (entry, old)
    return bool(fewer.measured_on) and not (more.measured_on and all(map(fewer.belongs_to, more.measured_on)))


def _raised_evidence(entry: Entry, old: Entry) -> str | None:
    now, was = entry.evidence or {}, old.evidence or {}
    for name in ERROR_FIGURES:
        if name in was and name not in now:
            return f"{name} is removed"
        if name in was and now[name] > was[name]:
            return f"{name} is raised from {was[name]:g} to {now[name]:g}"
    # These take the place of `rmse` as the yardstick for drift, so adding one can raise it.
    added = [name for name in ("max_abs", "ratio") if name in now and name not in was]
    return f"{added[0]} is added" if added and "ratio" not in was and was.keys() & set(ERROR_FIGURES) else None


def _alike(tolerances: Tolerances, entry: Entry) -> list[Entry]:
    """The entries of the same kind that reach every test of this one's."""
    found = tolerances.for_test(_as_text(entry.test))
    return [e for e in found if e.waive == entry.waive and e.tolerance.same_rule(entry.tolerance)]


def _covering(tolerances: Tolerances, entry: Entry) -> Entry | None:
    """The strongest entry of the same kind whose scope holds all of this one's."""
    scope = as_scope(entry)
    return max((e for e in _alike(tolerances, entry) if e.reaches(scope)), key=lambda e: e.precedence, default=None)


def as_scope(entry: Entry) -> Scope:
    """A scope that only entries at least as wide as this one reach."""
    check = entry.check and patterns.check_pattern(entry.check)
    return entry.scope._replace(test=_as_text(entry.test), check=check and _as_text(check))


def _as_text(pattern: str) -> str:
    """Text that only a pattern at least as wide can match: each wildcard becomes a character that no name has."""
    return "\0".join(patterns.pieces(pattern))


def _may_overlap(one: Entry, other: Entry) -> bool:
    starts = (
        (patterns.pieces(mine), patterns.pieces(theirs))
        for mine, theirs in zip(one.scope, other.scope, strict=True)
        if mine and theirs
    )
    return all(
        a == b or (len(a) > 1 and b[0].startswith(a[0])) or (len(b) > 1 and a[0].startswith(b[0])) for a, b in starts
    )
