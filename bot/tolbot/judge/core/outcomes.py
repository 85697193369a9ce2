"""Judges each measured check again under the current tolerances, since the file may have changed after the run."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tolbot.model.against import Against
from tolbot.model.causes import Cause, Subject
from tolbot.model.checks import Check
from tolbot.model.entries import Entry, Scope, Tolerance
from tolbot.model.failure_rates import FailureRate
from tolbot.model.findings import Finding, finding_id
from tolbot.model.node_id import NodeId
from tolbot.model.reasons import Reason
from tolbot.model.results import Results, TestResult
from tolbot.model.suspects import merged
from tolbot.model.tolerances import Tolerances
from tolbot.numerics import criteria
from tolbot.numerics.scales import describe_measurement


class JudgedCheck(Struct, gc=False):
    """A measured check, with the tolerance and the entry now in force, and whether it passes under them."""

    results: Results
    test: TestResult
    check: Check
    tolerance: Tolerance
    # The entry that sets `tolerance`, if the code doesn't.
    entry: Entry | None
    # An entry that matches, but was written for another tolerance in the code or for other parameters.
    suspended: Entry | None
    # None where only a rerun can tell.
    passes: bool | None

    @property
    def scope(self) -> Scope:
        return self.results.scope(self.test, self.check)

    @property
    def asserted(self) -> bool:
        """Whether the test's outcome depends on this check. A failure that it caught or expected doesn't count."""
        outcome = self.test.outcome
        return not self.check.discarded and (outcome == "failed" or (outcome == "passed" and self.check.passed))

    @property
    def fails(self) -> bool:
        """Whether the check is asserted and fails, on this input or on others that diagnosis tried."""
        if not self.asserted:
            return False
        return self.passes is False or (self.test.outcome == "failed" and self.fails_on_other_inputs(self.tolerance))

    @property
    def _stable_name(self) -> str:
        """The check's former name if no other check shares it, so that a finding keeps its id and its approvals."""
        former = self.check.former
        return former if former and sum(check.former == former for check in self.test.checks) == 1 else self.check.name

    @property
    def on_own_input(self) -> "JudgedCheck":
        """The check with the statistics of the test's own input, where `--seeds` gave it another's."""
        if not (self.check.input_index and self.test.own_input):
            return self
        own = next((check.stats for check in self.test.own_input.checks if check.key == self.check.key), None)
        return replace(self, check=replace(self.check, stats=own))

    def fails_on_other_inputs(self, tolerance: Tolerance) -> bool:
        """Returns whether diagnosis found inputs on which the check fails under this tolerance."""
        diagnosis = self.check.diagnosis
        return diagnosis is not None and diagnosis.failing_inputs > 0 and diagnosis.against.same_as(tolerance)

    def finding(self, cause: Cause, message: str, **fields: Any) -> Finding:
        """Returns a finding about this check, with its location, tolerance, statistics and diagnosis filled in."""
        check, stats, target = self.check, self.check.stats, self.results.run.target
        numbers: dict[str, Any] = self.tolerance.fields()
        if stats:
            numbers |= {
                "mismatched": stats.mismatched if self.passes == check.passed else 0 if self.passes else None,
                "total": stats.total,
                "max_abs": (stats.nonfinite_kind or "nan") if stats.nonfinite else stats.max_abs,
                "max_rel": (stats.nonfinite_kind or "nan") if stats.nonfinite else stats.max_rel,
                "rmse": stats.rmse,
                "ref_rmse": stats.ref_rmse,
            }
        against = check.against if cause.traits.subject in (Subject.COMPARISON, Subject.CHANGE) else None
        diagnosis = check.diagnosis if cause.traits.subject is Subject.COMPARISON or cause is Cause.LOOSENED else None
        # The base's code is the strongest evidence.
        suspects = merged(against.suspects if against else (), diagnosis.suspects if diagnosis else ())
        return Finding(
            id=finding_id(cause, target, self.test.id, self._stable_name, *check.key[1:]),
            test=self.test.id,
            check=check.name,
            target=target,
            cause=cause,
            message=message
            + (
                _describe_rate(check.failure_rate, check.input_index)
                if cause.traits.subject is Subject.COMPARISON
                else ""
            )
            + describe_measurement(self.tolerance, stats)
            + (f" {against.explanation}" if against else ""),
            file=check.file,
            line=check.line,
            dtype=check.dtype,
            entry=self.entry,
            stats=stats,
            diagnosis=check.diagnosis,
            remedy=check.diagnosis.remedy if check.diagnosis else None,
            parts_at=check.diagnosis.parts_at if check.diagnosis else None,
            suspects=suspects or None,
            repair=diagnosis.repair if diagnosis else None,
            against=Against(against.commit, against.same_math) if against else None,
            failure_rate=check.failure_rate,
            metrics=self.test.metrics,
            **numbers,
            **fields,
        )


class JudgedTest(Struct, gc=False):
    """One test's result on one target, with its judged checks."""

    results: Results
    test: TestResult
    checks: list[JudgedCheck]

    @property
    def key(self) -> tuple[str, str]:
        """The target's name and the test's id."""
        return self.results.run.target, self.test.id

    @property
    def file(self) -> str:
        """The file that defines the test."""
        return self.test.file or NodeId(self.test.id).file

    @property
    def ran_to_end(self) -> bool:
        """Whether the test ran to its end, so that all of its checks were recorded."""
        failure = self.test.failure
        if self.test.outcome != "failed":
            return self.test.outcome == "passed"
        return failure is not None and failure.kind == "check" and failure.finished and not failure.then

    @property
    def stopped_by_check(self) -> bool:
        """Whether the test failed in the run because of a check, and not because of another error."""
        failure = self.test.failure
        return (
            self.test.outcome == "failed"
            and failure is not None
            and failure.kind == "check"
            and any(judged.asserted and not judged.check.passed for judged in self.checks)
        )

    @property
    def outcome(self) -> str:
        """The recorded outcome, unless the statistics prove another under the current tolerances."""
        if any(judged.fails for judged in self.checks):
            return "failed"
        if (
            self.stopped_by_check
            and self.ran_to_end
            and all(judged.passes for judged in self.checks if judged.asserted)
        ):
            return "passed"
        return self.test.outcome

    def finding(self, reason: Reason, message: str) -> Finding:
        """Returns a finding about the test as a whole."""
        failure = self.test.failure if reason is Reason.TEST_ERROR else None
        if failure and failure.rate:
            message = f"{_describe_rate(failure.rate, failure.input_index, 'first').lstrip()} {message}"
        return Finding(
            id=finding_id(reason.cause, *self.key),
            test=self.test.id,
            target=self.results.run.target,
            cause=reason.cause,
            reasons=[reason],
            message=message,
            file=self.file,
            line=self.test.line,
            failure_rate=failure.rate if failure else None,
            metrics=self.test.metrics,
        )


def _describe_rate(rate: FailureRate | None, input_index: int, which: str = "worst") -> str:
    """Says on how many inputs of `--seeds` something fails. Empty unless it was tried on several."""
    if rate is None or rate.tried < 2:
        return ""
    where = f"input {input_index}" if input_index else "its own"
    return f" It fails on {rate.failed:,} of {rate.tried:,} inputs{f', {which} on {where}' * bool(rate.failed)}."


def judge_tests(runs: Iterable[Results], tolerances: Tolerances | None) -> list[JudgedTest]:
    """Judges every test of the runs. With no `tolerances`, each check keeps the tolerance that it ran with."""
    return _Judge(tolerances).tests(runs)


def judge_head_and_base(
    runs: Iterable[Results], tolerances: Tolerances, base: Iterable[Results], base_tolerances: Tolerances | None
) -> tuple[list[JudgedTest], list[JudgedTest]]:
    """Returns the judged tests of the change and those of the base.

    Most changes leave `tolerances.json` alone, and then the two share their look-ups.
    """
    head_judge, base = _Judge(tolerances), [results.on_own_inputs for results in base]
    same_entries = base_tolerances is not None and base_tolerances.entries == tolerances.entries
    return head_judge.tests(runs), (head_judge if same_entries else _Judge(base_tolerances)).tests(base)


def passes_under(check: Check, tolerance: Tolerance) -> bool | None:
    """Returns whether the check would pass under another tolerance, or None if only a rerun can tell."""
    diagnosis = check.diagnosis
    if diagnosis and diagnosis.confirmed and diagnosis.proposed and not diagnosis.proposed.looser_than(tolerance):
        return not (check.stats and check.stats.nonfinite)
    passes = criteria.passes(check, tolerance)
    # The statistics are of one input, and another may need more.
    return None if passes and check.failure_rate and check.failure_rate.failed > 1 else passes


class _Judge:
    """A judge of tests under one set of entries, which caches its look-ups."""

    def __init__(self, tolerances: Tolerances | None) -> None:
        self._tolerances = tolerances
        self._has_entries: dict[str, bool] = {}
        self._resolve = cache(tolerances.resolve) if tolerances else None

    def tests(self, runs: Iterable[Results]) -> list[JudgedTest]:
        return [self._test(results, test) for results in runs for test in results.tests]

    def _test(self, results: Results, test: TestResult) -> JudgedTest:
        tolerances, checks = self._tolerances, []
        if tolerances and test.id not in self._has_entries:
            self._has_entries[test.id] = bool(tolerances.for_test(test.id))
        resolve = self._resolve if self._has_entries.get(test.id) else None
        for check in test.checks:
            tolerance, entry, suspended = check.tolerance, None, None
            if tolerances is not None and check.governed:
                tolerance = check.code_tolerance
                if resolve:
                    tolerance, entry, suspended = resolve(results.scope(test, check), tolerance, test.parameters)
            passes = check.passed if tolerance == check.tolerance else passes_under(check, tolerance)
            checks.append(JudgedCheck(results, test, check, tolerance, entry, suspended, passes))
        return JudgedTest(results, test, checks)
