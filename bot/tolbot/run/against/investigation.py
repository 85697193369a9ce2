"""Replays one test on the change's code and on the base's, as a generator that yields the replays it needs."""

import math
import os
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
from tolbot.run.against.base_code import BaseCode, TestCode
from tolbot.run.against.suspects import Version
from tolbot.run.against.verdict import Conclusion, Matcher
from tolbot.run.against.wording import describe

_OTHER_INPUTS = "the test gets other inputs there"
_OWN_CODE = "none of the base's code computes what the check compares"


class BaseInvestigation:
    """The comparison of some checks of one test with the base's code."""

    def __init__(self, test: TestResult, checks: Sequence[Check], base: BaseCode) -> None:
        self.test, self._base = test, base
        # The time that its replays have taken so far.
        self.seconds = 0.0
        self._checks = checks
        self._conclusions: dict[CheckKey, Conclusion] = {}
        # The checks against stored values that only test code computes, some of it in an edited test.
        self._partly_own: set[CheckKey] = set()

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
        for tests in TestCode:
            if not (wanted := [key for key in keys if self._needs(key, tests)]):
                continue
            head = yield self._request(wanted, tests, of_the_base=False)
            if not (wanted := [key for key in wanted if self._is_known(key, head)]):
                return
            try:
                base: Replay | ReplayError = yield self._request(wanted, tests, of_the_base=True)
            except ReplayError as error:
                base = error
            for key in wanted:
                try:
                    conclusion = self._conclude(key, head, base, tests)
                except Exception as error:  # It reads the project's source, and a run's results must not be lost.
                    conclusion = Conclusion(None, f"the comparison failed ({type(error).__name__})")
                if self._supersedes(conclusion, self._conclusions.get(key), tests):
                    self._conclusions[key] = conclusion

    def _needs(self, key: CheckKey, tests: TestCode) -> bool:
        """Returns whether a check is to be run with these test files, after what the earlier ones showed."""
        if (conclusion := self._conclusions.get(key)) is None:
            return True
        if tests is TestCode.OF_THE_BASE:
            is_own = conclusion.why == _OWN_CODE or (conclusion.same_math and key in self._partly_own)
            return bool(is_own and self._base.test_sources(tests))
        is_another_version = bool(
            self._base.added_data or (self._base.reverted and self._base.test_sources(TestCode.MERGED))
        )
        is_open = conclusion.same_math is None and conclusion.why != _OWN_CODE
        return is_another_version and (is_open or self._blames_test_code(conclusion))

    def _is_known(self, key: CheckKey, head: Replay) -> bool:
        """Returns whether the change's own steps are known. If not, it notes why."""
        if isinstance(why := _steps_of(head, key), str):
            self._conclusions.setdefault(key, Conclusion(None, why))
        return not isinstance(why, str)

    def _blames_test_code(self, conclusion: Conclusion) -> bool:
        return bool(conclusion.leads) and self._base.is_test_code(conclusion.leads[0].path)

    def _request(self, keys: list[CheckKey], tests: TestCode, *, of_the_base: bool) -> ReplayRequest:
        by_path = defaultdict(list)
        for statement in self._base.diff(tests).statements:
            if statement.is_traced and statement.is_new != of_the_base:
                by_path[statement.path].append(statement.watched())
        watched = {file: by_path[path] for file, path in self._base.places(tests if of_the_base else None).items()}
        steps = StepsRequest({check.key: check.tolerance for check in self._checks if check.key in keys}, watched)
        names = [check.name for check in self.test.checks if check.former]
        base = tests.value if of_the_base else None
        return ReplayRequest(test=self.test.id, names=names, steps=steps, base=base, batched=of_the_base)

    def _conclude(self, key: CheckKey, head: Replay, base: Replay | ReplayError, tests: TestCode) -> Conclusion:
        new, old = _steps_of(head, key), str(base) if isinstance(base, ReplayError) else _steps_of(base, key)
        if isinstance(old, str):
            return Conclusion(None, self._base.without_folders(old))
        assert isinstance(new, Computation) and isinstance(base, Replay) and head.steps and base.steps
        used = base.steps.modules | {step.file for step in old.steps}
        if mistaken := min(used & self._base.modules_of_the_change(tests), default=None):
            return Conclusion(None, f"the test imports the change's {self._base.shown(mistaken)} there too")
        statements = self._base.diff(tests).statements
        versions = (
            Version([each for each in statements if each.is_new], self._base.places(None), head.steps),
            Version([each for each in statements if not each.is_new], self._base.places(tests), base.steps),
        )
        check = next(check for check in self._checks if check.key == key)
        conclusion = Matcher(new, old, versions, bitwise=bool(check.exact) and not check.passed).conclusion()
        if why := self._objection(key, conclusion, new, tests):
            return Conclusion(None, why)
        fails_there = any(each.key == key and not each.passed for each in base.result.checks)
        return conclusion._replace(fails_on_both=fails_there and not check.passed)

    def _objection(self, key: CheckKey, conclusion: Conclusion, new: Computation, tests: TestCode) -> str | None:
        """Returns why a conclusion says nothing about the base's code, if it doesn't."""
        if not conclusion.same_math:
            return (
                _OTHER_INPUTS if conclusion.same_math is False and self._has_other_inputs(conclusion, tests) else None
            )
        behind = (new.steps[index] for index in new.behind(result.step for result in new.results))
        if not (computed := [step for step in behind if step.source is Source.ARITHMETIC]):
            return "the check gets the same values, but no PyTorch operator computes them"
        are_new = [step.line in self._base.new_test_lines.get(step.file, ()) for step in computed]
        is_stored = any(result.is_stored for result in new.results)
        if is_stored and any(are_new) and all(map(self._base.is_in_test_code, {step.file for step in computed})):
            self._partly_own.add(key)
        return _OWN_CODE if all(are_new) and tests is not TestCode.OF_THE_BASE else None

    def _has_other_inputs(self, conclusion: Conclusion, tests: TestCode) -> bool:
        """Returns whether the first step to differ is data that test code made for the code under test.

        If the difference never leaves test code, that data may as well be a kernel's own table.
        """
        step = conclusion.step
        is_data = step is not None and (step.source is Source.DATA or not step.reads or conclusion.size == math.inf)
        is_passed_on = tests is TestCode.OF_THE_BASE or not all(map(self._base.is_in_test_code, conclusion.files))
        return is_data and is_passed_on and self._blames_test_code(conclusion)

    def _supersedes(self, later: Conclusion, earlier: Conclusion | None, tests: TestCode) -> bool:
        """Returns whether what these test files showed takes the place of what earlier ones did.

        The change's own helpers leave their changes out. They show that nothing changed only if all that was amiss
        before were the inputs, or a new file that the test loads.
        """
        if earlier is None or later.same_math is False:
            return True
        lacked_a_file = any(os.path.basename(path) in earlier.why for path in self._base.added_data)
        return bool(later.same_math) and (
            earlier.why == _OTHER_INPUTS or lacked_a_file or tests is TestCode.OF_THE_BASE
        )

    def _store(self, check: Check, conclusion: Conclusion) -> None:
        check.against = describe(conclusion, self._base)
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
