"""Turns verified offers into changes to numbers in test code.

A number changes only if each of its uses is the limit of a recorded check, and the new value suits all those checks.
Results may be untrusted. Whatever they hold, a file is only parsed, and one numeric literal becomes another.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from tolbot.judge.core.outcomes import JudgedCheck, judge_tests
from tolbot.judge.edits.limit_uses import LimitUses
from tolbot.judge.edits.number_uses import NumberUses, StrayUseError
from tolbot.judge.edits.python_source import UnreadableError, is_number
from tolbot.judge.edits.source_index import Function, Place, ReadFile, SourceIndex, UnreadableFileError
from tolbot.judge.edits.unseen_tests import UnseenTests, has_moved
from tolbot.judge.policy.sensitivity import sensitivity_veto, why_too_wide
from tolbot.model import patterns
from tolbot.model.checks import Check
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results
from tolbot.model.spans import Edit, SourceSpan
from tolbot.numerics.criteria import criterion_of
from tolbot.numerics.thresholds import OVERSIZED_RATIO

_OWN_NUMBER = "Give the check a number of its own, then run again."
_ENTRY = "Plain `tolbot apply` writes an entry instead."


class Obstacle(StrEnum):
    """Why a finding's number was not edited."""

    NOT_VERIFIED = "not-verified"
    NO_NUMBER = "no-number"
    HAS_ENTRY = "has-entry"
    UNREADABLE = "unreadable"
    SOURCE_CHANGED = "source-changed"
    SHARED = "shared"
    NOT_RUN = "not-run"


class AppliedEdit(NamedTuple):
    """An edit that was made, with the findings that it fixes."""

    edit: Edit
    findings: list[Finding]


class LeftAlone(NamedTuple):
    """A finding whose number was not edited."""

    finding: Finding
    obstacle: Obstacle
    # Why, and what to do. It quotes names from the results, so escape it before showing it.
    message: str


class CodeEdits(NamedTuple):
    """The new contents of the edited files, and what became of each finding: it is either in `made` or in `left`."""

    files: dict[str, bytes]
    made: list[AppliedEdit]
    left: list[LeftAlone]


class _BlockedError(Exception):
    def __init__(self, obstacle: Obstacle, message: str) -> None:
        self.obstacle, self.message = obstacle, message


class _EditRequest(NamedTuple):
    """The changes to numbers that one finding asks for."""

    finding: Finding
    judged: JudgedCheck
    # The new spelling of the number behind each component that has to change.
    texts: dict[str, str]

    @property
    def numbers(self) -> dict[SourceSpan, str]:
        return {self.judged.check.numbers[component]: text for component, text in self.texts.items()}


def edit_code(
    findings: Iterable[Finding],
    runs: Sequence[Results],
    read: ReadFile,
    paths: Callable[[], Iterable[str]],
    entries: Sequence[Entry] = (),
) -> CodeEdits:
    """Returns the edits to test code that fix these findings, as far as they are safe. It writes nothing.

    `paths` lists the project's files, and `entries` are those in `tolerances.json`. `runs` should hold every target,
    since one number serves them all.
    """
    editor, requests, left = _Editor(runs, read, paths, entries), [], []
    for finding in findings:
        try:
            with _blocking_if_unreadable():
                requests.append(editor.request(finding))
        except _BlockedError as blocked:
            left.append(_left_alone(finding, blocked))
    if stale := next((item for item in left if item.obstacle is Obstacle.SOURCE_CHANGED), None):
        return CodeEdits({}, [], left + [stale._replace(finding=request.finding) for request in requests])
    # If one number of a finding is rejected, the finding no longer justifies its others. So repeat until none is.
    while True:
        groups: dict[SourceSpan, list[_EditRequest]] = defaultdict(list)
        for request in requests:
            for number in request.numbers:
                groups[number].append(request)
        texts = {number: max((w.numbers[number] for w in group), key=float) for number, group in groups.items()}
        files, rejected = editor.attempt(groups, texts)
        if not rejected:
            made = [AppliedEdit(Edit(n.file, n.line, n.text, texts[n]), [w.finding for w in groups[n]]) for n in groups]
            return CodeEdits(files, sorted(made, key=lambda item: (item.edit.file, item.edit.line)), left)
        for request in requests:
            left += [
                _left_alone(request.finding, rejected[number]) for number in request.numbers if number in rejected
            ][:1]
        requests = [request for request in requests if rejected.keys().isdisjoint(request.numbers)]


@contextmanager
def _blocking_if_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableFileError as error:
        raise _BlockedError(Obstacle.UNREADABLE, f"{error}. Check the file, or make the edit by hand.") from None


def _left_alone(finding: Finding, blocked: _BlockedError) -> LeftAlone:
    entry_helps = finding.suggestion and blocked.obstacle is not Obstacle.SOURCE_CHANGED
    return LeftAlone(finding, blocked.obstacle, f"{blocked.message} {_ENTRY}" if entry_helps else blocked.message)


class _Editor:
    """An index of the checks and the source, which decides whether a number can safely change."""

    def __init__(
        self, runs: Sequence[Results], read: ReadFile, paths: Callable[[], Iterable[str]], entries: Sequence[Entry]
    ) -> None:
        self._entries, self._entries_of = entries, cache(self._entries_that_may_apply)
        self._ids: dict[str, set[str]] = defaultdict(set)
        self._checks_by_name: dict[object, list[JudgedCheck]] = defaultdict(list)
        self._governed: dict[SourceSpan, list[tuple[JudgedCheck, str]]] = defaultdict(list)
        self._indirectly_governed: dict[SourceSpan, JudgedCheck] = {}
        tests = judge_tests(runs, None)
        for judged_test in tests:
            self._ids[NodeId(judged_test.test.id).function].add(judged_test.test.id)
            for judged in judged_test.checks:
                self._checks_by_name[*judged_test.key, judged.check.name, judged.check.dtype].append(judged)
                for component in judged.check.code_tolerance.fields():
                    if number := judged.check.numbers.get(component):
                        self._governed[number].append((judged, component))
                self._indirectly_governed.update(dict.fromkeys(judged.check.leans_on, judged))
        checks = [judged.check for judged_test in tests for judged in judged_test.checks]
        files = {NodeId(judged_test.test.id).file for judged_test in tests} | {number.file for number in self._governed}
        support = {file for results in runs if results.collection for file in results.collection.support}
        self._sources = SourceIndex(read, paths, files, support)
        self._unseen = UnseenTests(runs, tests, self._sources)
        self._unseen_for_scores = UnseenTests(runs, tests, self._sources, of_scores=True)
        self._uses = NumberUses(self._sources, self._unseen.by_function, {check.comparator for check in checks})
        self._limits = LimitUses(checks, self._sources, self._uses)

    def request(self, finding: Finding) -> _EditRequest:
        """Returns the changes that a finding asks for, or raises `_BlockedError` if it cannot be fixed in the code."""
        alike = self._checks_by_name.get((finding.target, finding.test, finding.check, finding.dtype), ())
        same = [judged for judged in alike if judged.check.stats == finding.stats or finding.score]
        judged = next((judged for judged in same if judged.check.stats is finding.stats), same[0] if same else None)
        if judged is None or not (finding.edit or finding.suggestion):
            advice = "Only its candidate entry can be accepted." if finding.candidate else "Fix the test or the code."
            raise _BlockedError(Obstacle.NOT_VERIFIED, f"Diagnosis verified no new value. {advice}")
        if finding.entry:
            raise _BlockedError(Obstacle.HAS_ENTRY, "An entry, not the code, sets this check's tolerance.")
        request = _EditRequest(finding, judged, _new_literals(finding, judged))
        for number in request.numbers:
            module = self._sources.module(number.file)
            if not module.source.number_at(number) or has_moved(judged.test, module):
                why = f"{number.file} has changed since the run, so nothing is edited. Run the tests again."
                raise _BlockedError(Obstacle.SOURCE_CHANGED, why)
        return request

    def attempt(
        self, groups: dict[SourceSpan, list[_EditRequest]], texts: dict[SourceSpan, str]
    ) -> tuple[dict[str, bytes], dict[SourceSpan, _BlockedError]]:
        """Returns the edited files, and the numbers that must not change. The files count only if there are none."""
        files, rejected = {}, {}
        for number, group in groups.items():
            try:
                self._guard_checks(number, float(texts[number]), group)
                self._guard_entries(number)
                with _blocking_if_unreadable():
                    self._guard_uses(number)
                    self._guard_ids(number, float(texts[number]))
            except _BlockedError as blocked:
                rejected[number] = blocked
        for file in () if rejected else sorted({number.file for number in texts}):
            in_file = {number: text for number, text in texts.items() if number.file == file}
            try:
                files[file] = self._sources.module(file).source.with_numbers(in_file)
            except UnreadableError as error:
                rejected |= dict.fromkeys(
                    in_file, _BlockedError(Obstacle.UNREADABLE, f"{file} {error}. Edit it by hand.")
                )
        return files, rejected

    def _guard_checks(self, number: SourceSpan, value: float, group: Sequence[_EditRequest]) -> None:
        """Raises `_BlockedError` unless the new value suits every recorded check that the number governs."""
        if other := self._indirectly_governed.get(number):
            raise _shared_number_error(number, "goes into the tolerance of", other)
        requests = {id(request.judged): request for request in group}
        peers = {_assertion(request.judged): request for request in group}
        for judged, component in self._governed[number]:
            request, check = requests.get(id(judged)), judged.check
            new = Tolerance(**check.code_tolerance.fields() | {component: value})
            if request and component not in request.texts:
                why = f"sets the {component} of"
            elif request and request.finding.edit:
                why = "" if value == float(request.texts[component]) else "would get another value for"
            elif request:
                weak = check.diagnosis and sensitivity_veto(check, check.diagnosis, new)
                why = (
                    "would be too wide for" if weak or value > OVERSIZED_RATIO * float(request.texts[component]) else ""
                )
            elif (peer := peers.get(_assertion(judged))) and _has_similar_error(judged, component, peer, new):
                why = ""
            else:
                why = "governs a check for which the new value is unverified:"
            if why:
                raise _shared_number_error(number, why, judged)

    def _guard_uses(self, number: SourceSpan) -> None:
        """Raises `_BlockedError` unless each use of the number in the source is the limit of a check that ran."""
        try:
            uses = self._limits.uses_of(number)
        except StrayUseError as error:
            raise _stray_use_error(number, error.place) from None
        if not uses:  # The run saw it reach a check, so a call was resolved to the wrong function.
            raise _BlockedError(Obstacle.SHARED, f"{_describe(number)} can't be followed to its check. {_OWN_NUMBER}")
        unseen = self._unseen_by(number)
        for module, node in (use.path[0] for use in uses):
            function = module.enclosing_function(node)
            assert isinstance(function, Function), "Any other use is stray"
            is_test = self._uses.is_test(function)
            self._require_seen(number, unseen.of_test(module, function) if is_test else unseen.of_fixture(module))
        if stray := next((use for use in uses if not self._limits.is_limit(use)), None):
            raise _stray_use_error(number, stray.path[0])
        # A miss ends its loop and is never replayed, and the loop's other scores have their own noise.
        limits_a_score = any(judged.check.scores for judged, _ in self._governed[number])
        if limits_a_score and (loop := next(filter(None, (use.loop for use in uses)), None)):
            why = f"may limit other scores in the loop at {loop}. Edit it by hand, or parametrize the test."
            raise _BlockedError(Obstacle.SHARED, f"{_describe(number)} {why}")

    def _guard_entries(self, number: SourceSpan) -> None:
        """Raises `_BlockedError` if the edit may suspend an entry, as one for a target that these results lack."""
        for judged, component in self._governed[number]:
            for entry in self._entries_of(NodeId(judged.test.id).function):
                is_for_the_check = Entry(test="*", check=entry.check, reason="").reaches(judged.scope)
                replaced = (entry.replaces or {}).get(component, math.nan)
                if is_for_the_check and math.isclose(replaced, judged.check.code_tolerance.fields()[component]):
                    where = ", ".join(filter(None, entry.scope))
                    why = f"may be what the entry for {where} replaces, so a new value would suspend that entry"
                    raise _BlockedError(Obstacle.SHARED, f"{_describe(number)} {why}.")

    def _guard_ids(self, number: SourceSpan, value: float) -> None:
        """Raises `_BlockedError` if the edit may change a test id that matters.

        A parametrized number is part of its tests' ids. A test with a new id loses its entries, and draws other inputs.
        """
        node = self._sources.module(number.file).source.number_at(number)
        assert node, "`request` has found it"
        in_id = re.compile(rf"(?<![\d.]){re.escape(str(node.value))}(?![\d.])")
        governed_ids = {judged.test.id for judged, _ in self._governed[number]}
        for (module, mark), has_typed_id in self._uses.marks[node]:
            test = module.parents[mark]
            assert isinstance(test, Function), "Any other mark is stray"
            self._require_seen(number, self._unseen_by(number).of_test(module, test))
            if has_typed_id:
                continue
            # A hook may spell the number in any way, so any case of the function may have it in its id.
            results = self._unseen.results_of(module, test)
            functions = dict.fromkeys(NodeId(result.id).function for result in results)
            ungoverned = [result.id for result in results if result.id not in governed_ids]
            # pytest numbers the ids that are equal, so an id that the new value duplicates changes too.
            new_ids = {in_id.sub(str(value), test_id) for test_id in governed_ids}
            at_risk = [
                *(result.id for result in results if any(map(_depends_on_its_id, result.checks))),
                *(e.test for name in functions for e in self._entries_of(name) if _names_parameters(e, name)),
                *(
                    test_id
                    for test_id in ungoverned
                    if len(ungoverned) == len(results) or test_id in new_ids or in_id.search(NodeId(test_id).parameters)
                ),
            ]
            if at_risk:
                why = f"may be in the id {at_risk[0]}, which sets that test's seed and entries"
                raise _BlockedError(
                    Obstacle.SHARED, f"{_describe(number)} {why}. Give the parameters a list of `ids=`."
                )

    def _entries_that_may_apply(self, function: str) -> list[Entry]:
        """Returns the entries that may apply to a case of the test function, also one that only another target has."""
        return [
            entry
            for entry in self._entries
            if patterns.matches(entry.test.partition("[")[0], function)
            or any(patterns.matches(entry.test, test_id) for test_id in self._ids[function] if "*" in entry.test)
        ]

    def _unseen_by(self, number: SourceSpan) -> UnseenTests:
        is_of_scores = all(judged.check.scores for judged, _ in self._governed[number])
        return self._unseen_for_scores if is_of_scores else self._unseen

    def _require_seen(self, number: SourceSpan, unseen: str | None) -> None:
        if unseen:
            advice = "Run that too, or give the check a number of its own."
            raise _BlockedError(Obstacle.NOT_RUN, f"{_describe(number)} may also govern {unseen}. {advice}")


def _depends_on_its_id(check: Check) -> bool:
    """Returns whether the check has a fault that another seed could hide, or an entry that a new id would lose."""
    is_fault = not check.passed and not (check.diagnosis and check.diagnosis.effective_cause.is_rounding)
    return is_fault or check.origin == "entry"


def _names_parameters(entry: Entry, function: str) -> bool:
    """Returns whether the entry tells the function's cases apart, by their ids or by what it was measured on."""
    return bool(entry.measured_on) or not patterns.matches(entry.test, f"{function}[]")


def _new_literals(finding: Finding, judged: JudgedCheck) -> dict[str, str]:
    """Returns the new literal for each component of the tolerance that must grow, or raises `_BlockedError`."""
    check, texts = judged.check, {}
    if finding.edit:
        texts[_edited_component(finding.edit, check)] = finding.edit.new
    for component, value in finding.suggestion.tolerance.fields().items() if finding.suggestion else ():
        if value > check.code_tolerance.fields().get(component, 0):
            number = check.numbers.get(component)
            scientific = number and "e" in number.text.lower() and value < 1
            texts[component] = format(Decimal(repr(value)).normalize(), "e") if scientific else f"{value:.15g}"
    if not texts or not all(map(is_number, texts.values())):
        raise _BlockedError(Obstacle.NOT_VERIFIED, "The suggested value is not a plain number. Run the tests again.")
    if absent := " or ".join(sorted(texts.keys() - check.numbers.keys())):
        wanted = finding.suggestion.tolerance if finding.suggestion else texts[absent]
        raise _BlockedError(
            Obstacle.NO_NUMBER,
            f"The call at {check.file}:{check.line} has no number to change for its {absent}: it uses a default, "
            f"or computes the value. Give it {wanted} by hand.",
        )
    return texts


def _edited_component(edit: Edit, check: Check) -> str:
    """Returns which of the check's numbers the edit is for. A loop over scores records only one call's."""
    if not check.scores:
        return criterion_of(check).component
    own = (part for part, n in check.numbers.items() if (n.file, n.line, n.text) == (edit.file, edit.line, edit.old))
    is_unique = len({s.number for s in check.scores if s.number and s.number.text == edit.old}) == 1
    return next(own, "limit") if is_unique else "limit"


def _assertion(judged: JudgedCheck) -> object:
    """Returns a key that is equal for the same assertion in the same dtype, across parameters and targets."""
    return judged.check.file, judged.check.line, judged.check.name, judged.check.dtype


def _has_similar_error(judged: JudgedCheck, component: str, peer: _EditRequest, new: Tolerance) -> bool:
    """Returns whether a check passes with so much error that the new value suits it too.

    That happens, for example, with a parameter whose input is slightly smaller than the failing one's.
    """
    check, stats = judged.check, judged.check.stats
    if not (check.passed and judged.asserted and check.origin == "code" and stats) or check.diagnosis:
        return False
    if peer.finding.edit and (diagnosis := peer.judged.check.diagnosis) and diagnosis.proposed:
        new = diagnosis.proposed  # A lower bound is not written in the unit of its error.
    error = float(stats.max_rel) if component == "rtol" else criterion_of(check).error(stats) or 0.0
    return new.fields()[component] <= OVERSIZED_RATIO * error and not why_too_wide(stats, check.code_tolerance, new)


def _stray_use_error(number: SourceSpan, place: Place) -> _BlockedError:
    why = f"is used at {place}, where the run does not show that it is only the limit of a check"
    return _BlockedError(Obstacle.SHARED, f"{_describe(number)} {why}. {_OWN_NUMBER}")


def _shared_number_error(number: SourceSpan, how: str, judged: JudgedCheck) -> _BlockedError:
    where = f"{judged.check.name} in {judged.test.id} on {judged.results.run.target}"
    return _BlockedError(Obstacle.SHARED, f"{_describe(number)} also {how} {where}. {_OWN_NUMBER}")


def _describe(number: SourceSpan) -> str:
    return f"The number {number.text} at {number.file}:{number.line}"
