"""Replays one test on the change's code and on the base's, as a generator that yields the replays it needs."""

import math
import os
from collections.abc import Collection, Generator, Sequence

from msgspec.structs import replace

from tolbot.model.against import MAX_SUSPECTS, BaseComparison, Suspect
from tolbot.model.causes import Cause
from tolbot.model.checks import Check, CheckKey
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.protocol.replays import Replay, ReplayError, ReplayRequest
from tolbot.protocol.steps import Computation, Source, StepsRequest
from tolbot.protocol.verdict import because
from tolbot.run.against.base_code import BaseCode
from tolbot.run.against.statements import Statement
from tolbot.run.against.suspects import Lead, Link, Version
from tolbot.run.against.verdict import Conclusion, Matcher

# For each link: its evidence code, and the words after "The change at FILE:LINE".
_EVIDENCE = {
    Link.FEEDS_ANOTHER_VALUE: ("changed-value", "gives another value to the first step that differs"),
    Link.REMOVED: ("removed-step", "leaves out a step of the base's"),
    Link.COMPUTES: ("changed-step", "computes the first value that differs"),
    Link.GAVE_ANOTHER_VALUE: (
        "changed-value",
        "gives another value than on the base, before the first step that differs",
    ),
    Link.LEADS_TO: ("changed-nearby", "leads to the first step that differs"),
    Link.COMPUTES_LATER: ("changed-nearby", "computes a later value that differs"),
    Link.RAN_BEFORE: ("changed-nearby", "ran before the first step that differs"),
}


class BaseInvestigation:
    """The comparison of some checks of one test with the base's code."""

    def __init__(self, test: TestResult, keys: Collection[CheckKey], base: BaseCode) -> None:
        self.test, self._base = test, base
        # The time that its replays have taken so far.
        self.seconds = 0.0
        self._checks = [check for check in test.checks if check.key in keys]
        self._conclusions: dict[CheckKey, Conclusion] = {}
        self._failing_on_base: set[CheckKey] = set()

    def steps(self) -> Generator[ReplayRequest, Replay, None]:
        """Yields each replay request, and leaves the outcome on the test's checks."""
        why = "two runs of the same code differ"
        keys = [check.key for check in self._checks if not self._is_unrepeatable(check)]
        if self._base.needs_a_build:
            why = f"{self._base.needs_a_build} has changed, and the base's build of it is not here"
        elif keys:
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
        in_tests = conclusion.leads and self._base.is_test_file(str(self._base.top / conclusion.leads[0].path))
        return not isinstance(_steps_of(head, key), str) and (conclusion.same_math is None or bool(in_tests))

    def _request(self, keys: list[CheckKey], version: int | None) -> ReplayRequest:
        statements = self._statements(version)
        watched = {
            file: [each.watched() for each in statements if each.path == path and each.is_traced]
            for file, path in self._base.places(version).items()
        }
        names = [check.name for check in self.test.checks if check.former]
        return ReplayRequest(
            test=self.test.id, names=names, steps=StepsRequest(keys, watched), base=version, batched=version is not None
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
            return Conclusion(None, f"the test imports the change's {self._shown(mistaken)} there too")
        if any(check.key == key and not check.passed for check in base.result.checks):
            self._failing_on_base.add(key)
        versions = (
            Version(self._statements(None, version), self._base.places(None), head.steps.executions),
            Version(self._statements(version), self._base.places(version), base.steps.executions),
        )
        conclusion = Matcher(new, old, versions).conclusion()
        computed = (step for step in new.steps if step.source is Source.ARITHMETIC)
        if conclusion.same_math and all(step.line in self._base.new_test_lines.get(step.file, ()) for step in computed):
            return Conclusion(None, "none of the base's code computes what the check compares")
        if conclusion.same_math is False and self._has_other_inputs(conclusion):
            return Conclusion(None, _OTHER_INPUTS)
        return conclusion

    def _has_other_inputs(self, conclusion: Conclusion) -> bool:
        """Returns whether the first step to differ is data that test code made."""
        step = conclusion.step
        in_tests = conclusion.leads and self._base.is_test_file(str(self._base.top / conclusion.leads[0].path))
        return bool(in_tests and step and (step.source is Source.DATA or not step.reads or conclusion.size == math.inf))

    def _store(self, check: Check, conclusion: Conclusion) -> None:
        suspects = [self._suspect(lead, conclusion) for lead in _worth_showing(conclusion.leads)]
        check.against = BaseComparison(
            commit=self._base.commit,
            same_math=conclusion.same_math,
            explanation=self._explanation(check, conclusion),
            suspects=suspects,
            rounding=conclusion.rounding if math.isfinite(conclusion.rounding or 0) else None,
        )
        if conclusion.same_math is False and (conclusion.has_stored_operand or check.stored):
            _withhold_offer(check)

    def _explanation(self, check: Check, conclusion: Conclusion) -> str:
        code, step = f"the code of {self._base.commit[:7]}", conclusion.step
        place = step and (f"`{step.name}` ({self._shown(step.file)}:{step.line})" if step.file else step.name)
        if conclusion.same_math is None:
            return f"It could not be compared with {code}: {conclusion.why}{f' {place}' if place else ''}."
        too = " The check fails there too." if check.key in self._failing_on_base and not check.passed else ""
        if conclusion.same_math:
            growth = "far larger" if conclusion.size > 1e6 else f"{float(f'{conclusion.size:.2g}'):,g}× as large"
            lost = f", but its rounding error is now {growth}" if conclusion.size else ""
            return f"The float64 result is the same as with {code}{lost}.{too}"
        by = f"by a relative {conclusion.size:.1g}" if conclusion.size < math.inf else "in shape"
        where = f", first at {place}" if step and step.file and not conclusion.leads else ""
        return f"The mathematics has changed: the float64 result differs {by} from that of {code}{where}.{too}"

    def _suspect(self, lead: Lead, conclusion: Conclusion) -> Suspect:
        evidence, words = _EVIDENCE[lead.link]
        file, commit = self._shown(str(self._base.top / lead.path)), self._base.commit[:7]
        text = f"The change at {file}:{lead.line} {words}{'' if lead.link is Link.REMOVED else ' in float64'}."
        if conclusion.same_math:
            is_certain = lead.link < Link.LEADS_TO
            evidence, verb = ("lost-precision", "loses") if is_certain else (evidence, "may lose")
            text = f"The change at {file}:{lead.line} {verb} precision that {commit} keeps."
        return Suspect(file, lead.line, lead.step.module, evidence, text)

    def _shown(self, file: str) -> str:
        """Returns a path relative to pytest's root folder, or from the name of an installed package on."""
        for version in range(self._base.versions):
            file = file.replace(str(self._base.folder(version)), str(self._base.top))
        installed = file.rpartition("-packages/")
        return installed[2] if installed[1] else os.path.relpath(file, self._base.root)


_OTHER_INPUTS = "the test's helpers make other inputs there"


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


def _worth_showing(leads: Sequence[Lead]) -> list[Lead]:
    """Returns the best leads. Weak ones are left out beside a strong one, since a wrong pointer is worse than none."""
    if not leads:
        return []
    weakest = max(leads[0].link, Link.GAVE_ANOTHER_VALUE)
    return [lead for lead in leads if lead.link <= weakest][:MAX_SUSPECTS]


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
