"""Assembles findings into a report: worst first, with unique IDs, the counts and the verdict."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry
from tolbot.model.findings import Counts, Finding, Passing, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results, Run, TestResult
from tolbot.model.tolerances import FILE_NAME

_SELECTS_BY_PAST_RUNS = re.compile(r"--(lf|last-failed|(sw|stepwise)(-skip|-reset)?|testmon(-forceselect)?)")
# An option whose value may be the next argument. pytest's commonest flags take no value.
_MAY_TAKE_A_VALUE = re.compile(r"--[^=]+|-(?![lqsvx]+$)[a-zA-Z]+")
_KEPT_INPUT = {
    "seed": "What these tests expect seems to depend on the seed that they set, so failures of that kind don't count",
    "state": "These tests have another outcome when they run again in one process, so other inputs don't count",
}
_MAX_NAMED = 5


def summarise(
    findings: Iterable[Finding], runs: Sequence[Results], tests: Sequence[JudgedTest], notes: Iterable[str] = ()
) -> Report:
    """Returns the report for these findings. It also makes their IDs unique and sets their `reproduce` commands."""
    ordered = sorted(findings, key=_order)
    seen: Counter[str] = Counter()
    for finding in ordered:
        seen[finding.id] += 1
        if seen[finding.id] > 1:  # One test can report twice, as with two seeds.
            finding.id = finding_id(finding.id, seen[finding.id])
    add_reproduce_commands(ordered, runs)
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
        notes=[*notes, *_seed_notes(runs)],
        unobserved=sorted({test.id for test in ran if not test.checks}),
        runs=[results.run for results in runs],
    )


def _seed_notes(runs: Sequence[Results]) -> Iterator[str]:
    """Yields notes on which tests `--seeds` tried on other inputs, and which it could not."""
    ran = [t for r in runs if r.run.other_inputs for t in r.tests if t.outcome in ("passed", "failed")]
    if tests := {test.id for test in ran}:
        tried = len({test.id for test in ran if test.inputs > 1})
        note = f"{tried:,} of {len(tests):,} tests were tried on other inputs."
        if fixed := len({test.id for test in ran if not test.draws}):
            note += f" {fixed:,} of the rest {'draws' if fixed == 1 else 'draw'} no random numbers."
        untried = (test for test in ran if test.draws and test.inputs == 1 and test.checks)
        if stored := len({test.id for test in untried if all(check.stored or check.scores for check in test.checks)}):
            note += f" {stored:,} {'checks' if stored == 1 else 'check'} only stored values or scores."
        yield note
    for code, why in _KEPT_INPUT.items():
        if kept := sorted({test.id for test in ran if test.kept_input == code}):
            more = f", and {len(kept) - _MAX_NAMED:,} more" if len(kept) > _MAX_NAMED else ""
            yield f"{why}: {', '.join(kept[:_MAX_NAMED])}{more}."


def finding_about_entry(cause: Cause, entry: Entry, message: str, like: Finding | None = None) -> Finding:
    """Returns a non-blocking finding about an entry itself. It takes its statistics from `like`, if given."""
    fields: dict[str, Any] = {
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
    fields |= {} if entry.waive else entry.tolerance.fields()
    return replace(like, **fields) if like else Finding(**fields)


def _order(finding: Finding) -> tuple[object, ...]:
    """Returns the sort key: blocking findings first, then by cause.

    A loosening that covers a bug ranks with that bug.
    """
    rank = min(finding.cause.rank, (finding.because or finding.cause).rank)
    place = finding.test or "", finding.check or "", finding.target or ""
    return not finding.blocking, rank, *place, finding.id, finding.message, finding.rmse or 0


def add_passing_targets(findings: Sequence[Finding], tests: Sequence[JudgedTest]) -> None:
    """Sets each finding's `passes_on` to the targets on which its check passes and has no finding."""
    reported = {(finding.test, finding.check, finding.target) for finding in findings if finding.target}
    wanted = {test for test, check, _ in reported if check}
    passing: dict[object, list[Passing]] = defaultdict(list)
    for judged_test in tests:
        target, test = judged_test.key
        for judged in judged_test.checks if test in wanted else ():
            if judged.asserted and judged.passes and (test, judged.check.name, target) not in reported:
                passing[test, judged.check.name].append(
                    Passing(target, judged.check.dtype, judged.tolerance, judged.check.stats)
                )
    for finding in findings:
        if finding.target:
            finding.passes_on = passing.get((finding.test, finding.check), [])


def add_reproduce_commands(findings: Iterable[Finding], runs: Sequence[Results]) -> None:
    """Sets each finding's `reproduce` to a shell command that runs its test again.

    A finding about an entry has no target, so it uses the first run of the test that the entry names.
    """
    wanted = [finding for finding in findings if finding.test]
    by_target = {results.run.target: results for results in runs}
    any_about_entry = any(finding.target is None for finding in wanted)
    by_test = {test.id: results for results in reversed(runs) for test in results.tests} if any_about_entry else {}
    options = {id(results): _suite_options(results) for results in runs} if wanted else {}
    flaky = {(results.run.target, test.id): test for results in runs for test in results.tests if test.own_input}
    for finding in wanted:
        results = by_target.get(finding.target) if finding.target else by_test.get(finding.test or "")
        # Moved values pass when they are run alone.
        if results and finding.test and Reason.EXPECTED_CHANGED not in finding.reasons:
            input_index = _input_of(finding, flaky.get((finding.target or "", finding.test)))
            finding.reproduce = _command(finding.test, results.run, input_index, options[id(results)])


def _input_of(finding: Finding, test: TestResult | None) -> int:
    """Returns the input of `--seeds` that a finding is about. The test's own is 0."""
    if test is None or finding.failure_rate is None:
        return 0
    if finding.check is None:
        return test.failure.input_index if test.failure else 0
    same = (check for check in test.checks if (check.name, check.dtype) == (finding.check, finding.dtype))
    return next((check.input_index for check in same if check.failure_rate is finding.failure_rate), 0)


def _command(test: str, run: Run, input_index: int, suite_options: Sequence[str]) -> str:
    options = ["--out", "rerun.json", *(["--device", run.machine.device] if run.machine else [])]
    options += ["--mode", run.mode, "--seed", str(run.seed), *["--twice"] * run.twice]
    options += ["--ranks", str(run.ranks)] if run.ranks > 1 else []
    options += ["--input", str(input_index)] if input_index else []
    # Ids start at pytest's root folder. One that starts like an option or an argument file must stay a path.
    path = f"{run.root}/{test}" if run.root else test
    # The path comes first, since an option such as `--cov` would take it for its value.
    return shlex.join(["tolbot", "run", *options, "--", "./" * path.startswith(("-", "@")) + path, *suite_options])


def _suite_options(results: Results) -> list[str]:
    """Returns pytest's arguments without the paths and the options that select by past runs, such as `--lf`.

    All others are kept, since any of them may change the test.
    """
    args = results.run.args
    positions: dict[str, list[int]] = {}
    for index, arg in enumerate(args):
        positions.setdefault(arg, []).append(index)
    after_option = {index + 1 for index, arg in enumerate(args) if _MAY_TAKE_A_VALUE.fullmatch(arg)}
    if results.collection:
        # These are the words that pytest took for paths. One of them may also be an option's value.
        counts = Counter(word for word in results.collection.filters if not word.startswith("-"))
        paths = {
            index
            for word, count in counts.items()
            for index in sorted(positions.get(word, ()), key=lambda index: index not in after_option)[-count:]
        }
    else:
        paths = {index for index, arg in enumerate(args) if not (index in after_option or arg.startswith(("-", "@")))}
    return [arg for index, arg in enumerate(args) if index not in paths and not _SELECTS_BY_PAST_RUNS.fullmatch(arg)]
