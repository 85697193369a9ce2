"""Finds entries to tighten or remove, and checks that catch nothing. No finding of an audit blocks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from tolbot.judge.audit import slack
from tolbot.judge.audit.invisible_characters import mistyped_entries
from tolbot.judge.audit.reach import Reach
from tolbot.judge.baseline.file_changes import as_scope
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest, judge_tests
from tolbot.judge.core.summary import finding_about_entry, summarise
from tolbot.judge.policy.entries import ERROR_STATISTICS, entry_for, evidence
from tolbot.judge.policy.offers import offer_tightening
from tolbot.model.causes import Cause
from tolbot.model.device_specs import TOOLKITS
from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.findings import Finding, Report
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import FILE_NAME, Resolution, Tolerances
from tolbot.numerics.criteria import criterion_of, passes
from tolbot.numerics.sizing import scaled

_DEFAULTS = Settings()
_MAX_NAMED = 5


def audit(
    runs: Sequence[Results],
    tolerances: Tolerances,
    *,
    code_slack: bool = False,
    settings: Settings = _DEFAULTS,
    files: Collection[str] | None = None,
) -> Report:
    """Returns a report of stale entries, slack tolerances and blind checks.

    With `code_slack`, it also reports slack tolerances in test code. `files` are the test files that entries name and
    that still exist, where the caller can tell.
    """
    tests = judge_tests(runs, tolerances)
    entries = _EntryAudit(tests, tolerances, Reach(runs, tests, tolerances, settings, files))
    findings = list(entries.findings())
    for judged_test in tests:
        for judged in judged_test.checks:
            found = (_blind(judged), _code_slack(judged) if code_slack else None)
            findings += [_waive(finding, [judged], tolerances) for finding in found if finding]
    return replace(summarise(findings, runs, tests, entries.notes()), audit=True)


def apply_audit(tolerances: Tolerances, report: Report) -> Tolerances:
    """Returns the entries with the audit's findings applied. Slack in test code is left for a person to edit."""
    found = [finding for finding in report.findings if not finding.waived]
    return tolerances.with_changes(
        put=(f.suggestion for f in found if f.cause is Cause.SLACK and f.entry and f.suggestion),
        drop=(f.entry for f in found if f.cause is Cause.STALE and f.entry),
    )


class _EntryAudit:
    """The audit of a file's entries.

    It goes from the highest precedence to the lowest, since the checks of a removed entry fall to the next one.
    """

    def __init__(self, tests: Sequence[JudgedTest], tolerances: Tolerances, reach: Reach) -> None:
        self._tolerances, self._reach = tolerances, reach
        self._removed: set[object] = set()
        self._unaudited = 0
        self._mistyped = {entry.key: finding for entry, finding in mistyped_entries(tolerances, tests)}
        self._old_evidence: list[str] = []
        self._checks: dict[object, list[JudgedCheck]] = defaultdict(list)
        for judged_test in tests:
            for judged in judged_test.checks:
                if entry := judged.entry or judged.suspended:
                    self._checks[entry.key].append(judged)

    def findings(self) -> Iterator[Finding]:
        for entry in sorted(self._tolerances, key=lambda entry: entry.precedence, reverse=True):
            checks = self._checks[entry.key]
            if changes := _software_changes(entry, checks):
                self._old_evidence.append(f"{entry.test} ({changes})")
            if entry.key in self._mistyped:
                yield self._mistyped[entry.key]
            elif not self._reach.saw_all(entry):
                self._unaudited += 1
            elif finding := self._judge(entry, checks) if checks else self._unused(entry):
                finding.message += f" Its evidence is old: {changes}." if changes else ""
                yield finding

    def notes(self) -> Iterator[str]:
        if self._unaudited:
            yield f"Entries not audited, as a target, shard or test in their scope did not run: {self._unaudited:,}."
        if self._old_evidence:
            more = f" and {len(self._old_evidence) - _MAX_NAMED:,} more" if len(self._old_evidence) > _MAX_NAMED else ""
            yield f"Evidence taken on older software: {'; '.join(self._old_evidence[:_MAX_NAMED])}{more}."

    def _unused(self, entry: Entry) -> Finding | None:
        """Returns a `stale` finding for an entry that governs no check, unless it is overridden or a waiver in use."""
        tests = self._reach.tests_of(entry)
        if tests and (entry.waive or self._reach.reaches_a_check(entry)):
            return None
        if entry.key in self._stale_waiver_keys:
            return None
        finding = finding_about_entry(
            Cause.STALE, entry, f"The entry matches no {'check' if tests else 'test'}. Remove it."
        )
        if waiver := self._stale_waiver(entry):
            finding.waived = f"{FILE_NAME}: {waiver.reason}"
        else:
            self._removed.add(entry.key)
        return finding

    @cached_property
    def _stale_waiver_keys(self) -> set[object]:
        """The keys of the waivers of `stale` that cover some entry."""
        return {waiver.key for entry in self._tolerances if (waiver := self._stale_waiver(entry))}

    def _stale_waiver(self, entry: Entry) -> Entry | None:
        """Returns the waiver of `stale` whose scope contains the entry's, if there is one."""
        return None if entry.waive == Cause.STALE else self._tolerances.waiver(as_scope(entry), Cause.STALE)

    def _judge(self, entry: Entry, checks: list[JudgedCheck]) -> Finding | None:
        """Returns a `stale` finding if the checks don't need the entry, or a `slack` one if they need far less."""
        margin = slack.evidence_margin(entry, checks)
        successors = self._successors(entry, checks, margin)
        if successors is not None:
            finding = _waive(
                finding_about_entry(Cause.STALE, entry, _why_stale(checks, successors)), checks, self._tolerances
            )
            if not finding.waived:
                self._remove(entry, checks, successors)
            return finding
        live = [judged for judged in checks if judged.entry]
        if not live or not (tolerance := slack.tighter(entry.tolerance, live, margin)):
            return None
        worst = max(live, key=lambda judged: judged.check.stats.max_abs if judged.check.stats else 0)
        message = f"The entry is far looser than its checks need: {tolerance} would do."
        finding = finding_about_entry(Cause.SLACK, entry, message, like=worst.finding(Cause.SLACK, message))
        tighter = replace(entry, **tolerance.fields(), evidence=_lowered_evidence(entry, worst, margin))
        offer_tightening(finding, tighter, entry.tolerance)
        return _waive(finding, checks, self._tolerances)

    def _successors(self, entry: Entry, checks: list[JudgedCheck], margin: float) -> list[Resolution] | None:
        """Returns what would govern each check without the entry, or None if that would loosen or fail one."""
        successors = []
        for judged in checks:
            rest = [
                e for e in self._tolerances.for_test(judged.test.id) if e is not entry and e.key not in self._removed
            ]
            try:
                successor = Tolerances(rest).resolve(judged.scope, judged.check.code_tolerance, judged.test.parameters)
            except InputError:  # The entry settles a tie between two others.
                return None
            if not slack.no_wider(successor.tolerance, judged.tolerance, judged.check.stats):
                return None
            unaffected = judged.entry is None and successor.entry is None
            if not unaffected and (judged.fails or not passes(judged.check, scaled(successor.tolerance, 1 / margin))):
                return None
            successors.append(successor)
        return successors

    def _remove(self, entry: Entry, checks: list[JudgedCheck], successors: list[Resolution]) -> None:
        """Marks the entry as removed, and hands each of its checks to the entry that takes over."""
        self._removed.add(entry.key)
        for judged, successor in zip(checks, successors, strict=True):
            if next_entry := successor.entry or successor.suspended:
                self._checks[next_entry.key].append(replace(judged, **successor._asdict()))


def _why_stale(checks: Sequence[JudgedCheck], successors: Sequence[Resolution]) -> str:
    if all(judged.suspended and not judged.suspended.matches_parameters(judged.test.parameters) for judged in checks):
        return f"The entry is suspended, since its id now names {checks[0].test.parameters}. Remove it."
    if all(judged.suspended for judged in checks):
        return f"The entry is suspended, since the code now has {checks[0].check.code_tolerance}. Remove it."
    instead = "another entry" if any(successor.entry for successor in successors) else "the code's own tolerance"
    return f"The entry is no longer needed: its checks pass with {instead}. Remove it."


def _lowered_evidence(entry: Entry, worst: JudgedCheck, margin: float) -> dict[str, object] | None:
    """Returns the evidence for a tightened entry, in which current measurements replace outdated ones.

    No error statistic rises, since that would be a loosening.
    """
    if not entry.evidence or margin > 1:
        return entry.evidence
    old, new = entry.evidence, evidence(worst)
    errors = {name: min(old[name], new.get(name, old[name])) for name in ERROR_STATISTICS if name in old}
    return old | {name: value for name, value in new.items() if name not in ERROR_STATISTICS} | errors


def _blind(judged: JudgedCheck) -> Finding | None:
    """Returns a `blind` finding if the test discards the check's result, or if an all-zero output would pass."""
    stats = judged.check.stats
    if judged.check.discarded:
        return judged.finding(
            Cause.BLIND,
            "The test discards this comparison's result. Assert it.",
            blocking=False,
            reasons=[Reason.BLIND],
        )
    if (
        judged.asserted
        and not judged.check.exact
        and stats
        and criterion_of(judged.check).cost(stats, judged.tolerance).zeros_pass
    ):
        message = "An all-zero output would pass."
        if stats.zeros_error:
            message = f"An all-zero output would pass: its error would be only {stats.zeros_error:.3g}."
        elif stats.expected_max:
            message = f"An all-zero output would pass, though the reference reaches {stats.expected_max:.3g}."
        return judged.finding(
            Cause.BLIND, f"{message} Tighten the tolerance or scale the inputs.", blocking=False, reasons=[Reason.BLIND]
        )
    return None


def _code_slack(judged: JudgedCheck) -> Finding | None:
    """Returns a `slack` finding if the tolerance in the test's code is far looser than this input needs."""
    if (
        judged.entry
        or not judged.check.governed
        or not judged.asserted
        or not (tolerance := slack.tighter(judged.tolerance, [judged]))
    ):
        return None
    message = f"The tolerance in the code is far looser than this input needs: {tolerance} would do."
    finding = judged.finding(Cause.SLACK, message, blocking=False)
    offer_tightening(finding, entry_for(judged, tolerance, "Tighter than the code's own"), judged.tolerance)
    return finding


def _waive(finding: Finding, checks: Sequence[JudgedCheck], tolerances: Tolerances) -> Finding:
    """Marks the finding as waived if a waiver covers any of the checks, and returns it."""
    if waiver := next(filter(None, (tolerances.waiver(judged.scope, finding.cause) for judged in checks)), None):
        finding.waived = f"{FILE_NAME}: {waiver.reason}"
    return finding


def _software_changes(entry: Entry, checks: Sequence[JudgedCheck]) -> str:
    """Describes the software that has been upgraded since the entry's evidence was taken. Empty if none has."""
    machines = list({id(m): m for judged in checks if (m := judged.results.run.machine)}.values())
    changes = []
    for name in ("torch", "driver", *TOOLKITS):
        then = (entry.evidence or {}).get(name)
        now = max(filter(None, (getattr(machine, name) for machine in machines)), key=_version, default=None)
        if then and now and _version(then) < _version(now):
            changes.append(f"{name} {then}, now {now}")
    return ", ".join(changes)


def _version(text: str) -> tuple[int, ...]:
    """Returns a sort key that puts "2.9.1+cu128" before "2.13.0", and CANN's "8.0.RC3" before "8.0.0"."""
    parts = re.findall(r"(rc)?(\d{1,9})", text.partition("+")[0].lower())[:4]
    return (*(int(digits) - 1000 * bool(candidate) for candidate, digits in parts), 0, 0, 0, 0)[:4]
