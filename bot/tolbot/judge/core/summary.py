"""Puts findings into a report: unique IDs, worst first, with the counts and the verdict."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry
from tolbot.model.findings import Counts, Finding, Passing, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results, Run
from tolbot.model.tolerances import FILE_NAME

_BY_PAST_RUNS = re.compile(r"--(lf|last-failed|(sw|stepwise)(-skip|-reset)?|testmon(-forceselect)?)")
# An option that the next argument may belong to. pytest's commonest flags take no value.
_MAY_TAKE_A_VALUE = re.compile(r"--[^=]+|-(?![lqsvx]+$)[a-zA-Z]+")


def summarise(
    findings: Iterable[Finding], runs: Sequence[Results], tests: Sequence[JudgedTest], notes: Iterable[str] = ()
) -> Report:
    ordered = sorted(findings, key=_order)
    seen: Counter[str] = Counter()
    for finding in ordered:
        seen[finding.id] += 1
        if seen[finding.id] > 1:  # One test can report twice, as with two seeds.
            finding.id = finding_id(finding.id, seen[finding.id])
    add_commands(ordered, runs)
    outcomes = Counter(judged.outcome for judged in tests)
    ran = (judged.test for judged in tests if judged.test.outcome in ("passed", "failed"))
    return Report(
        verdict="fail" if any(finding.blocking for finding in ordered) else "pass",
        counts=Counts(
            tests=len(tests),
            passed=outcomes["passed"],
            failed=outcomes["failed"],
            skipped=outcomes["skipped"],
            observed=sum(bool(judged.checks) for judged in tests),
        ),
        findings=ordered,
        notes=list(notes),
        unobserved=sorted({test.id for test in ran if not test.checks}),
        runs=[results.run for results in runs],
    )


def about_entry(cause: Cause, entry: Entry, message: str, like: Finding | None = None) -> Finding:
    """A finding about an entry itself, with the figures of `like`. It doesn't block."""
    own: dict[str, Any] = {
        "id": finding_id(cause, *entry.identity),
        "test": entry.test,
        "check": entry.check,
        "target": None,
        "cause": cause,
        "reasons": [Reason.STALE] if cause is Cause.STALE else [],
        "message": message,
        "blocking": False,
        "file": FILE_NAME,
        "line": None,
        "entry": entry,
    }
    own |= {} if entry.waive else entry.tolerance.fields()
    return replace(like, **own) if like else Finding(**own)


def _order(finding: Finding) -> tuple[object, ...]:
    """A loosening that covers a bug ranks with that bug."""
    rank = min(finding.cause.rank, (finding.because or finding.cause).rank)
    place = finding.test or "", finding.check or "", finding.target or ""
    return not finding.blocking, rank, *place, finding.id, finding.message, finding.rmse or 0


def add_passing_targets(findings: Sequence[Finding], tests: Sequence[JudgedTest]) -> None:
    reported = {(finding.test, finding.check, finding.target) for finding in findings if finding.target}
    wanted = {test for test, check, _ in reported if check}
    passing: dict[object, list[Passing]] = defaultdict(list)
    for judged in tests:
        target, test = judged.key
        for one in judged.checks if test in wanted else ():
            if one.asserted and one.passes and (test, one.check.name, target) not in reported:
                passing[test, one.check.name].append(Passing(target, one.check.dtype, one.tolerance, one.check.stats))
    for finding in findings:
        if finding.target:
            finding.passes_on = passing.get((finding.test, finding.check), [])


def add_commands(findings: Iterable[Finding], runs: Sequence[Results]) -> None:
    """A finding about an entry has no target, and gets the first run of the test that the entry names."""
    wanted = [finding for finding in findings if finding.test]
    by_target = {results.run.target: results for results in runs}
    entries = any(finding.target is None for finding in wanted)
    by_test = {test.id: results for results in reversed(runs) for test in results.tests} if entries else {}
    options = {id(results): _suites_options(results) for results in runs} if wanted else {}
    for finding in wanted:
        results = by_target.get(finding.target) if finding.target else by_test.get(finding.test or "")
        if results and finding.test:
            finding.reproduce = _command(finding.test, results.run, options[id(results)])


def _command(test: str, run: Run, suites_options: Sequence[str]) -> str:
    options = ["--out", "rerun.json", *(["--device", run.machine.device] if run.machine else [])]
    options += ["--mode", run.mode, "--seed", str(run.seed), *["--twice"] * run.twice]
    # Ids start at pytest's root folder. One that starts like an option or an argument file must stay a path.
    path = f"{run.root}/{test}" if run.root else test
    # It comes first, since an option such as `--cov` would take it for its value.
    return shlex.join(["tolbot", "run", *options, "--", "./" * path.startswith(("-", "@")) + path, *suites_options])


def _suites_options(results: Results) -> list[str]:
    """Returns pytest's arguments, less the paths and what selects by past runs. Any other may change the test."""
    args = results.run.args
    places: dict[str, list[int]] = {}
    for place, arg in enumerate(args):
        places.setdefault(arg, []).append(place)
    after_option = {place + 1 for place, arg in enumerate(args) if _MAY_TAKE_A_VALUE.fullmatch(arg)}
    if results.collection:
        # These are the words that pytest took for paths. One of them may also be an option's value.
        counts = Counter(word for word in results.collection.filters if not word.startswith("-"))
        paths = {
            place
            for word, count in counts.items()
            for place in sorted(places.get(word, ()), key=lambda place: place not in after_option)[-count:]
        }
    else:
        paths = {place for place, arg in enumerate(args) if not (place in after_option or arg.startswith(("-", "@")))}
    return [arg for place, arg in enumerate(args) if place not in paths and not _BY_PAST_RUNS.fullmatch(arg)]
