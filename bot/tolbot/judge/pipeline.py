"""The steps that turn results and tolerances into a report."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tolbot.judge.audit.invisible_characters import mistyped_entries
from tolbot.judge.baseline.against_base import compare_with_base
from tolbot.judge.baseline.baseline import lost_test
from tolbot.judge.baseline.file_changes import file_loosenings
from tolbot.judge.baseline.moves import base_after_moves, find_moves
from tolbot.judge.baseline.renames import loosened_by_renaming, match_by_id, only_moved
from tolbot.judge.core.failures import JudgedFinding, has_new_setup_error
from tolbot.judge.core.outcomes import JudgedTest, judge_head_and_base
from tolbot.judge.core.summary import add_passing_targets, finding_about_entry, summarise
from tolbot.judge.coverage import coverage
from tolbot.judge.coverage.selection import may_hide_parameters, selection_notes, unseen_parameters
from tolbot.judge.coverage.shard_consistency import why_mixed
from tolbot.judge.policy.grant import grant
from tolbot.judge.scores.findings import ScoreJudge
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding, Report
from tolbot.model.patterns import is_pattern
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.setting_values import Settings, implied_device_and_mode
from tolbot.model.tolerances import FILE_NAME, Tolerances

_DEFAULTS = Settings()


def judge(
    runs: Sequence[Results],
    tolerances: Tolerances,
    *,
    base: Sequence[Results] | None = None,
    base_tolerances: Tolerances | None = None,
    targets: Collection[str] = (),
    settings: Settings = _DEFAULTS,
    alone: bool = False,
    expect_base: bool = True,
    history: Sequence[Results] | None = None,
) -> Report:
    """Judges the runs under `tolerances`, compares them with the base, and returns the report.

    `targets` are those that must have reported; by default, those of the base. With `alone`, a runner judges only its
    own results, so other shards, targets and selections, and a base, are not required. Without `expect_base`, no note
    says that the base is absent. Scores are judged by the results in `history`, which are by default the base's.
    """
    tests, base_tests = judge_head_and_base(runs, tolerances, base or (), base_tolerances)
    baseline = {judged.key: judged for judged in base_tests}
    complete_targets = {
        target for target, target_runs in coverage.by_target(runs).items() if coverage.is_fully_reported(target_runs)
    }
    if base_tolerances and base_tolerances.entries != tolerances.entries:
        moves = find_moves(base_tolerances, tests, base_tests, lambda judged: judged.key[0] in complete_targets)
        base_tolerances = base_after_moves(base_tolerances, tolerances, moves)
    scores = ScoreJudge(history or base or ())
    found = _compare(tests, base_tests, base_tolerances, settings, scores)
    if not alone or {tuple(r.run.args) for r in runs} == {tuple(r.run.args) for r in base or ()}:
        found += _lost_tests(tests, baseline, complete_targets, found, settings, scores)
    expected = set(targets or (results.run.target for results in base or ()))
    saw_all = (
        all(r.run.target in complete_targets and not may_hide_parameters(r) for r in runs)
        and expected <= complete_targets
    )
    grant(found, [*tests, *unseen_parameters(tests)], settings, saw_all=saw_all)
    for item in found:
        if item.finding.on_base and item.finding.cause is Cause.ERROR:
            item.finding.on_base = not has_new_setup_error(item.test, baseline[item.test.key])
        _decide_blocking(item, base_tolerances if item.finding.cause is Cause.LOOSENED else tolerances)

    findings = [item.finding for item in found]
    if base_tolerances is not None:
        loosenings = [finding for finding in findings if finding.cause is Cause.LOOSENED]
        findings += file_loosenings(tolerances, base_tolerances, tests, loosenings)
    add_passing_targets(findings, tests)
    findings += [*_suspended_entries(tests), *coverage.unfinished(runs), *coverage.mixed(runs)]
    findings += [finding for _, finding in mistyped_entries(tolerances, tests)]
    gaps = list(base_gaps(runs, base or ())) if expect_base else []
    if alone:
        findings += coverage.unmeasured([results for results in runs if results.run.shard == (1, 1)])
    else:
        findings += [*coverage.unreported(runs, expected), *coverage.unmeasured(runs)]
        findings += [
            coverage.missing_finding(Reason.NO_BASE, target, "base", gap)
            for target, gap in gaps
            if settings.require_base
        ]
    return summarise(findings, runs, tests, [*(gap for _, gap in gaps), *_run_notes(runs), *_operator_notes(tests)])


def findings_by_check(
    results: Results, tolerances: Tolerances, base: Sequence[Results], settings: Settings
) -> list[JudgedFinding]:
    """Returns one run's failures, loosenings and drift, each with its check if it has one, and with no offers."""
    tests, base_tests = judge_head_and_base([results], tolerances, base, None)
    scores, baseline = ScoreJudge(base), {test.key: test for test in base_tests}
    found = _compare(tests, base_tests, None, settings, scores)
    return found + _lost_tests(tests, baseline, {results.run.target}, found, settings, scores)


def _compare(
    tests: Sequence[JudgedTest],
    base: Sequence[JudgedTest],
    base_file: Tolerances | None,
    settings: Settings,
    scores: ScoreJudge,
) -> list[JudgedFinding]:
    """Returns the findings of each test, against the base's test of the same id or the same parameters."""
    base_by_key = match_by_id(tests, base)
    pairs = [(test, base_by_key.get(test.key)) for test in tests]
    moved_on = {before.key for test, before in pairs if before and before.key != test.key}
    return [
        item
        for test, before in pairs
        for item in compare_with_base(
            test,
            before,
            base_file,
            settings,
            scores,
            test.key in moved_on and before is not None and before.key == test.key,
        )
    ]


def _suspended_entries(tests: Sequence[JudgedTest]) -> Iterator[Finding]:
    """Yields a `stale` finding for each suspended entry, except a pattern that was measured on other parameters."""
    reached = {
        judged.suspended.key: judged for judged_test in tests for judged in judged_test.checks if judged.suspended
    }
    for judged in reached.values():
        if (entry := judged.suspended) and (
            entry.matches_parameters(judged.test.parameters) or not is_pattern(entry.test)
        ):
            why = entry.why_suspended(judged.check.code_tolerance, judged.test.parameters)
            advice = (
                "update `replaces`"
                if entry.matches_parameters(judged.test.parameters)
                else "move it with `tolbot apply --base`"
            )
            yield finding_about_entry(Cause.STALE, entry, f"The entry is suspended: {why}. Remove it, or {advice}.")


def _lost_tests(
    tests: Sequence[JudgedTest],
    baseline: Mapping[tuple[str, str], JudgedTest],
    complete_targets: set[str],
    found: Sequence[JudgedFinding],
    settings: Settings,
    scores: ScoreJudge,
) -> list[JudgedFinding]:
    """Finds the base's tests that are gone, and the loosenings that a renamed test would hide.

    Only `complete_targets` count: a target with an absent shard gets one finding for that, not one for each test.
    """
    present = {judged.key for judged in tests} if baseline else set()
    absent = (judged for key, judged in baseline.items() if key[0] in complete_targets and key not in present)
    lost = [JudgedFinding(finding, judged) for judged in absent if (finding := lost_test(judged))]
    new = [judged for judged in tests if judged.key not in baseline] if lost else []
    known_ids = {item.finding.id for item in found}
    stayed = [judged for judged in tests if judged.key in baseline]
    renamed = loosened_by_renaming(new, [item.test for item in lost], stayed, settings, scores)
    moved = only_moved(new, [item.test for item in lost])
    return [item for item in lost if item.test.key not in moved] + [
        item for item in renamed if item.finding.id not in known_ids
    ]


def _decide_blocking(item: JudgedFinding, waivers: Tolerances | None) -> None:
    """Decides whether a finding blocks, given the base and the waivers.

    Only the base's file can waive a loosening, or a change could excuse itself.
    """
    finding, judged_test = item.finding, item.test
    finding.blocking = not finding.on_base
    if waivers is None:
        return
    if item.check:
        waiver = waivers.waiver(item.check.scope, finding.cause)
    else:
        scope = judged_test.results.scope(judged_test.test)._replace(check=finding.check, dtype=finding.dtype)
        waiver = waivers.waiver(scope, finding.cause)
        if not waiver and not finding.check:
            check_waivers = [waivers.waiver(judged.scope, finding.cause) for judged in judged_test.checks]
            waiver = check_waivers[0] if check_waivers and all(check_waivers) else None
    if waiver and item.fatal:
        finding.message += " An entry waives this cause, but no waiver makes a failing test pass."
    elif waiver:
        finding.blocking, finding.waived = False, f"{FILE_NAME}: {waiver.reason}"


def base_gaps(runs: Sequence[Results], base: Sequence[Results]) -> Iterator[tuple[str | None, str]]:
    """Yields `(target, message)` where the base's results are absent or incomplete. The target None means all."""
    unchecked = "loosening in test code and drift were not checked"
    if not base:
        yield None, f"There are no base results, so {unchecked}."
        return
    base_by_target = coverage.by_target(base)
    for target, target_runs in coverage.by_target(runs).items():
        if target not in base_by_target:
            yield target, f"The base has no results for {target}, so {unchecked} there."
        elif why_mixed(base_by_target[target]) or not (
            coverage.is_fully_reported(base_by_target[target]) or _same_shards(target_runs, base_by_target[target])
        ):
            yield target, f"The base's results for {target} are incomplete, so for some tests {unchecked}."


def _same_shards(runs: Sequence[Results], base: Sequence[Results]) -> bool:
    """Returns whether the base has a complete run of each shard in `runs`."""
    return {r.run.shard for r in runs} <= {r.run.shard for r in base if r.complete and not r.problem}


def _run_notes(runs: Sequence[Results]) -> Iterator[str]:
    """Yields notes on how the runs were made: their selection, commits, root folder and misleading target names."""
    yield from selection_notes(runs)
    commits = {results.run.target: results.run.commit for results in runs if results.collection and results.run.commit}
    if len(set(commits.values())) > 1:
        listed = ", ".join(f"{target} at {commit[:7]}" for target, commit in sorted(commits.items()))
        yield f"The targets measured different commits: {listed}."
    for root in sorted({results.run.root for results in runs} - {""}):
        yield f"pytest's root folder was {root}, so it read {FILE_NAME} and the settings there."
    # Reports show a target by its name, which must not pass a CPU off as an A100.
    for run in {results.run.target: results.run for results in runs}.values():
        device, mode = implied_device_and_mode(run.target)
        if run.machine and (device not in ("auto", run.machine.device) or mode not in (None, run.mode)):
            yield f"Despite its name, the target {run.target} ran on {run.machine.device}, in mode {run.mode}."


def _operator_notes(tests: Sequence[JudgedTest]) -> Iterator[str]:
    if operators := sorted({name for judged in tests for name in judged.test.nondeterministic_ops}):
        yield f"These operators ran without a deterministic implementation: {', '.join(operators)}."
