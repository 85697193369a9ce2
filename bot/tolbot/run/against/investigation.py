"""Replays one test on the change's code and on the base's, as a generator that yields the replays it needs."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence

from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.checks import Check, CheckKey
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.protocol.replays import Replay, ReplayError, ReplayRequest
from tolbot.protocol.steps import Computation, Source, StepsRequest
from tolbot.protocol.verdict import because
from tolbot.run.against.base_code import BaseCode
from tolbot.run.against.statements import Statement
from tolbot.run.against.suspects import Version
from tolbot.run.against.verdict import Conclusion, Matcher
from tolbot.run.against.wording import describe

_OTHER_INPUTS = "the test's helpers make other inputs there"


class BaseInvestigation:
    """The comparison of some checks of one test with the base's code."""

    def __init__(self, test: TestResult, checks: Sequence[Check], base: BaseCode) -> None:
        self.test, self._base = test, base
        # The time that its replays have taken so far.
        self.seconds = 0.0
        self._checks = checks
        self._conclusions: dict[CheckKey, Conclusion] = {}
        # The checks that fail on the base too.
        self._failing: set[CheckKey] = set()

    def steps(self) -> Generator[ReplayRequest, Replay, None]:
        """Yields each replay request, and leaves the outcome on the test's checks."""
        why = "two runs of the same code differ"
        keys = [check.key for check in self._checks if not self._is_unrepeatable(check)]
        if keys:
            try:
                yield from self._compare(keys)
            except ReplayError as error:
                why = str(error)
        for check in self._checks:
            self._store(check, self._conclusions.get(check.key) or Conclusion(None, why))

    def _is_unrepeatable(self, check: Check) -> bool:
        return bool(self.test.unrepeatable or (check.diagnosis and Reason.UNREPEATABLE in check.diagnosis.reasons))

    def _compare(self, keys: list[CheckKey]) -> Generator[ReplayRequest, Replay, None]:
        head = yield self._request(keys, None)
        self._conclusions = {key: Conclusion(None, why) for key in keys if isinstance(why := _steps_of(head, key), str)}
        for version in range(self._base.versions):
            if not (keys := [key for key in keys if key not in self._conclusions or self._is_open(key, head)]):
                break
            try:
                base: Replay | ReplayError = yield self._request(keys, version)
            except ReplayError as error:
                base = error
            for key in keys:
                self._conclusions[key] = _after(self._conclusions.get(key), self._conclude(key, head, base, version))

    def _is_open(self, key: CheckKey, head: Replay) -> bool:
        """Returns whether the base's helpers may be why the test did not run, or differs."""
        conclusion = self._conclusions[key]
        is_open = conclusion.same_math is None or self._blames_test_code(conclusion)
        return is_open and not isinstance(_steps_of(head, key), str)

    def _blames_test_code(self, conclusion: Conclusion) -> bool:
        return bool(conclusion.leads) and self._base.is_test_code(conclusion.leads[0].path)

    def _request(self, keys: list[CheckKey], version: int | None) -> ReplayRequest:
        by_path = defaultdict(list)
        for statement in (each for each in self._statements(version) if each.is_traced):
            by_path[statement.path].append(statement.watched())
        watched = {file: by_path[path] for file, path in self._base.places(version).items()}
        tolerances = {check.key: check.tolerance for check in self._checks if check.key in keys}
        names = [check.name for check in self.test.checks if check.former]
        return ReplayRequest(
            test=self.test.id,
            names=names,
            steps=StepsRequest(tolerances, watched),
            base=version,
            batched=version is not None,
        )

    def _statements(self, version: int | None, against: int = 0) -> list[Statement]:
        """Returns the changed statements of a version of the base, or the change's that differ from `against`."""
        differing = (each for each in self._base.diff.statements if self._base.has(version or against, each.id))
        return [each for each in differing if each.is_new == (version is None)]

    def _conclude(self, key: CheckKey, head: Replay, base: Replay | ReplayError, version: int) -> Conclusion:
        if isinstance(base, ReplayError):
            return Conclusion(None, str(base))
        new, old = _steps_of(head, key), _steps_of(base, key)
        if isinstance(new, str) or isinstance(old, str):
            return Conclusion(None, old if isinstance(old, str) else str(new))
        assert head.steps and base.steps
        used = base.steps.modules | {step.file for step in old.steps}
        if mistaken := min(used & self._base.changed_modules(version), default=None):
            return Conclusion(None, f"the test imports the change's {self._base.shown(mistaken)} there too")
        if any(check.key == key and not check.passed for check in base.result.checks):
            self._failing.add(key)
        versions = (
            Version(self._statements(None, version), self._base.places(None), head.steps.executions),
            Version(self._statements(version), self._base.places(version), base.steps.executions),
        )
        is_bitwise = any(check.key == key and check.exact and not check.passed for check in self._checks)
        conclusion = Matcher(new, old, versions, bitwise=is_bitwise).conclusion()
        behind = (new.steps[index] for index in new.behind(result.step for result in new.results))
        computed = [step for step in behind if step.source is Source.ARITHMETIC]
        if conclusion.same_math and not computed:
            return Conclusion(None, "the check gets the same values, but no PyTorch operator computes them")
        if conclusion.same_math and all(step.line in self._base.new_test_lines.get(step.file, ()) for step in computed):
            return Conclusion(None, "none of the base's code computes what the check compares")
        if conclusion.same_math is False and self._has_other_inputs(conclusion):
            return Conclusion(None, _OTHER_INPUTS)
        return conclusion

    def _has_other_inputs(self, conclusion: Conclusion) -> bool:
        """Returns whether the first step to differ is data that test code made."""
        step = conclusion.step
        is_an_input = step is not None and (step.source is Source.DATA or not step.reads or conclusion.size == math.inf)
        return is_an_input and self._blames_test_code(conclusion)

    def _store(self, check: Check, conclusion: Conclusion) -> None:
        check.against = describe(conclusion, self._base, fails_on_both=check.key in self._failing and not check.passed)
        if conclusion.same_math is False and (conclusion.has_stored_operand or check.stored):
            _withhold_offer(check)


def _steps_of(replay: Replay, key: CheckKey) -> Computation | str:
    """Returns a check's steps, or a clause that says why the replay has none."""
    if replay.steps and key in replay.steps.computations:
        return replay.steps.computations[key]
    if any(check.key == key for check in replay.result.checks):
        return "the check runs in a child process"
    if replay.error:
        return f"the test stops with {replay.error.splitlines()[0][:300].rstrip('.')}"
    return "the test skips itself" if replay.result.outcome == "skipped" else "the test doesn't reach the check"


def _after(first: Conclusion | None, second: Conclusion) -> Conclusion:
    """Combines the conclusion with the base's helpers, if there is one, with that with the change's helpers.

    The second leaves changed helpers out, so it shows that nothing changed only if they merely make other inputs.
    """
    if first is None or second.same_math is False or (first.why == _OTHER_INPUTS and second.same_math):
        return second
    return first


def _withhold_offer(check: Check) -> None:
    """Takes back the tolerance of a check whose stored values are of other mathematics.

    It is done in the diagnosis, so that a reporter of any release makes no offer.
    """
    if (diagnosis := check.diagnosis) and diagnosis.effective_cause.traits.offer:
        if diagnosis.effective_cause.is_rounding:
            verdict = because(
                Reason.CHANGED_MATH,
                "the difference is no larger than rounding, but the stored values are of code that computed "
                "something else",
            )
            diagnosis = replace(diagnosis, cause=Cause.UNVERIFIED, explanation=verdict.explanation, reasons=[])
            diagnosis.advice = diagnosis.remedy = None
        reasons = [*diagnosis.reasons, Reason.CHANGED_MATH.value]
        check.diagnosis = replace(diagnosis, reasons=reasons, proposed=None, confirmed=False, withheld=False)
