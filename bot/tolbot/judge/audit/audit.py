"""Entries to tighten or drop, and checks that catch nothing. Nothing found here blocks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from tolbot.judge.audit import slack
from tolbot.judge.audit.invisible_characters import pasted_entries
from tolbot.judge.audit.reach import Reach
from tolbot.judge.baseline.file_changes import as_scope
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest, judge_tests
from tolbot.judge.core.summary import about_entry, summarise
from tolbot.judge.policy.entries import ERROR_FIGURES, entry_for, evidence
from tolbot.judge.policy.offers import tighten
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
_MOST_NAMED = 5


def audit(
    runs: Sequence[Results],
    tolerances: Tolerances,
    *,
    code_slack: bool = False,
    settings: Settings = _DEFAULTS,
    files: Collection[str] | None = None,
) -> Report:
    """`files` are the test files that entries name and that still exist, where the caller can tell."""
    tests = judge_tests(runs, tolerances)
    entries = _Entries(tests, tolerances, Reach(runs, tests, tolerances, settings, files))
    findings = list(entries.findings())
    for judged in tests:
        for one in judged.checks:
            found = (_blind(one), _code_slack(one) if code_slack else None)
            findings += [_waive(finding, [one], tolerances) for finding in found if finding]
    return replace(summarise(findings, runs, tests, entries.notes()), audit=True)


def tightened(tolerances: Tolerances, report: Report) -> Tolerances:
    """The entries after what an audit found. Slack in test code is for a person to edit."""
    found = [finding for finding in report.findings if not finding.waived]
    return tolerances.changed(
        put=(f.suggestion for f in found if f.cause is Cause.SLACK and f.entry and f.suggestion),
        drop=(f.entry for f in found if f.cause is Cause.STALE and f.entry),
    )


class _Entries:
    """Goes from the strongest entry to the weakest, since the checks of a removed entry fall to the next."""

    def __init__(self, tests: Sequence[JudgedTest], tolerances: Tolerances, reach: Reach) -> None:
        self._tolerances, self._reach = tolerances, reach
        self._removed: set[object] = set()
        self._unseen = 0
        self._pasted = {entry.key: finding for entry, finding in pasted_entries(tolerances, tests)}
        self._aged: list[str] = []
        self._checks: dict[object, list[JudgedCheck]] = defaultdict(list)
        for judged in tests:
            for one in judged.checks:
                if entry := one.entry or one.suspended:
                    self._checks[entry.key].append(one)

    def findings(self) -> Iterator[Finding]:
        for entry in sorted(self._tolerances, key=lambda entry: entry.precedence, reverse=True):
            checks = self._checks[entry.key]
            if age := _age(entry, checks):
                self._aged.append(f"{entry.test} ({age})")
            if entry.key in self._pasted:
                yield self._pasted[entry.key]
            elif not self._reach.saw_all(entry):
                self._unseen += 1
            elif finding := self._judge(entry, checks) if checks else self._unused(entry):
                finding.message += f" Its evidence is old: {age}." if age else ""
                yield finding

    def notes(self) -> Iterator[str]:
        if self._unseen:
            yield f"Entries not audited, as a target, shard or test that they reach did not run: {self._unseen:,}."
        if self._aged:
            more = f" and {len(self._aged) - _MOST_NAMED:,} more" if len(self._aged) > _MOST_NAMED else ""
            yield f"Evidence taken on older software: {'; '.join(self._aged[:_MOST_NAMED])}{more}."

    def _unused(self, entry: Entry) -> Finding | None:
        tests = self._reach.tests_of(entry)
        if tests and (entry.waive or self._reach.reaches_a_check(entry)):
            return None
        if entry.key in self._keepers:
            return None
        finding = about_entry(Cause.STALE, entry, f"The entry matches no {'check' if tests else 'test'}. Remove it.")
        if keeper := self._keeper(entry):
            finding.waived = f"{FILE_NAME}: {keeper.reason}"
        else:
            self._removed.add(entry.key)
        return finding

    @cached_property
    def _keepers(self) -> set[object]:
        return {keeper.key for entry in self._tolerances if (keeper := self._keeper(entry))}

    def _keeper(self, entry: Entry) -> Entry | None:
        """The waiver of `stale` whose scope holds the entry's."""
        return None if entry.waive == Cause.STALE else self._tolerances.waiver(as_scope(entry), Cause.STALE)

    def _judge(self, entry: Entry, checks: list[JudgedCheck]) -> Finding | None:
        margin = slack.margin(entry, checks)
        heirs = self._heirs(entry, checks, margin)
        if heirs is not None:
            finding = _waive(about_entry(Cause.STALE, entry, _why_stale(checks, heirs)), checks, self._tolerances)
            if not finding.waived:
                self._remove(entry, checks, heirs)
            return finding
        live = [one for one in checks if one.entry]
        if not live or not (tolerance := slack.tighter(entry.tolerance, live, margin)):
            return None
        worst = max(live, key=lambda one: one.check.stats.max_abs if one.check.stats else 0)
        message = f"The entry is far looser than its checks need: {tolerance} would do."
        finding = about_entry(Cause.SLACK, entry, message, like=worst.finding(Cause.SLACK, message))
        tighter = replace(entry, **tolerance.fields(), evidence=_lowered(entry, worst, margin))
        tighten(finding, tighter, entry.tolerance)
        return _waive(finding, checks, self._tolerances)

    def _heirs(self, entry: Entry, checks: list[JudgedCheck], margin: float) -> list[Resolution] | None:
        """What would govern each check without the entry, or None if that would loosen or fail one."""
        heirs = []
        for one in checks:
            rest = [e for e in self._tolerances.for_test(one.test.id) if e is not entry and e.key not in self._removed]
            try:
                heir = Tolerances(rest).resolve(one.scope, one.check.code, one.test.parameters)
            except InputError:  # The entry settles a tie between two others.
                return None
            if not slack.no_wider(heir.tolerance, one.tolerance, one.check.stats):
                return None
            unaffected = one.entry is None and heir.entry is None
            if not unaffected and (one.fails or not passes(one.check, scaled(heir.tolerance, 1 / margin))):
                return None
            heirs.append(heir)
        return heirs

    def _remove(self, entry: Entry, checks: list[JudgedCheck], heirs: list[Resolution]) -> None:
        self._removed.add(entry.key)
        for one, heir in zip(checks, heirs, strict=True):
            if successor := heir.entry or heir.suspended:
                self._checks[successor.key].append(replace(one, **heir._asdict()))


def _why_stale(checks: Sequence[JudgedCheck], heirs: Sequence[Resolution]) -> str:
    if all(one.suspended and not one.suspended.belongs_to(one.test.parameters) for one in checks):
        return f"The entry is suspended, since its id now names {checks[0].test.parameters}. Remove it."
    if all(one.suspended for one in checks):
        return f"The entry is suspended, since the code now has {checks[0].check.code}. Remove it."
    instead = "another entry" if any(heir.entry for heir in heirs) else "the code's own tolerance"
    return f"The entry is no longer needed: its checks pass with {instead}. Remove it."


def _lowered(entry: Entry, worst: JudgedCheck, margin: float) -> dict[str, object] | None:
    """Evidence that is out of date gives way to today's. No figure rises, for that would be a loosening."""
    if not entry.evidence or margin > 1:
        return entry.evidence
    old, new = entry.evidence, evidence(worst)
    figures = {name: min(old[name], new.get(name, old[name])) for name in ERROR_FIGURES if name in old}
    return old | {name: value for name, value in new.items() if name not in ERROR_FIGURES} | figures


def _blind(one: JudgedCheck) -> Finding | None:
    stats = one.check.stats
    if one.check.discarded:
        return one.finding(
            Cause.BLIND,
            "The test discards this comparison's result. Assert it.",
            blocking=False,
            reasons=[Reason.BLIND],
        )
    if one.asserted and not one.check.exact and stats and criterion_of(one.check).cost(stats, one.tolerance).zeros_pass:
        message = "An all-zero output would pass."
        if stats.zeros_error:
            message = f"An all-zero output would pass: its error would be only {stats.zeros_error:.3g}."
        elif stats.expected_max:
            message = f"An all-zero output would pass, though the reference reaches {stats.expected_max:.3g}."
        return one.finding(
            Cause.BLIND, f"{message} Tighten the tolerance or scale the inputs.", blocking=False, reasons=[Reason.BLIND]
        )
    return None


def _code_slack(one: JudgedCheck) -> Finding | None:
    if (
        one.entry
        or not one.check.governed
        or not one.asserted
        or not (tolerance := slack.tighter(one.tolerance, [one]))
    ):
        return None
    message = f"The tolerance in the code is far looser than this input needs: {tolerance} would do."
    finding = one.finding(Cause.SLACK, message, blocking=False)
    tighten(finding, entry_for(one, tolerance, "Tighter than the code's own"), one.tolerance)
    return finding


def _waive(finding: Finding, checks: Sequence[JudgedCheck], tolerances: Tolerances) -> Finding:
    if waiver := next(filter(None, (tolerances.waiver(one.scope, finding.cause) for one in checks)), None):
        finding.waived = f"{FILE_NAME}: {waiver.reason}"
    return finding


def _age(entry: Entry, checks: Sequence[JudgedCheck]) -> str:
    """The software that has moved on since the entry's evidence was taken."""
    machines = list({id(m): m for one in checks if (m := one.results.run.machine)}.values())
    moved = []
    for name in ("torch", "driver", *TOOLKITS):
        then = (entry.evidence or {}).get(name)
        now = max(filter(None, (getattr(machine, name) for machine in machines)), key=_version, default=None)
        if then and now and _version(then) < _version(now):
            moved.append(f"{name} {then}, now {now}")
    return ", ".join(moved)


def _version(text: str) -> tuple[int, ...]:
    """Orders "2.9.1+cu128" before "2.13.0", and CANN's "8.0.RC3" before "8.0.0"."""
    parts = re.findall(r"(rc)?(\d{1,9})", text.partition("+")[0].lower())[:4]
    return (*(int(digits) - 1000 * bool(candidate) for candidate, digits in parts), 0, 0, 0, 0)[:4]
