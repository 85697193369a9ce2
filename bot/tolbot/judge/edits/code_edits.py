"""Vouched offers as changes to numbers in test code.

A number changes only if each of its uses is the limit of a recorded check, and the new value suits all those checks.
Results may be a stranger's. Whatever they hold, a file is only parsed, and one numeric literal becomes another.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from enum import StrEnum
from typing import NamedTuple

from tolbot.judge.core.outcomes import JudgedCheck, judge_tests
from tolbot.judge.edits.limit_uses import LimitUses
from tolbot.judge.edits.number_uses import NumberUses, StrayUseError
from tolbot.judge.edits.python_source import UnreadableError, is_number
from tolbot.judge.edits.source_index import Function, Place, Read, SourceIndex, UnreadableFileError
from tolbot.judge.edits.unseen_tests import UnseenTests, has_moved
from tolbot.judge.policy.sensitivity import lost_power, too_wide
from tolbot.model.checks import Check
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results, TestResult
from tolbot.model.spans import Edit, SourceSpan
from tolbot.numerics.criteria import criterion_of
from tolbot.numerics.thresholds import OVERSIZED

_OWN_NUMBER = "Give the check a number of its own, then run again."
_ENTRY = "Plain `tolbot apply` writes an entry instead."


class Obstacle(StrEnum):
    NOT_VOUCHED = "not-vouched"
    NO_NUMBER = "no-number"
    HAS_ENTRY = "has-entry"
    UNREADABLE = "unreadable"
    MOVED_ON = "moved-on"
    SHARED = "shared"
    NOT_RUN = "not-run"


class Made(NamedTuple):
    edit: Edit
    findings: list[Finding]


class LeftAlone(NamedTuple):
    finding: Finding
    obstacle: Obstacle
    # Why, and the way out. It quotes names from the results, so escape it.
    message: str


class CodeEdits(NamedTuple):
    """Each finding is either among `made` or in `left`."""

    files: dict[str, bytes]
    made: list[Made]
    left: list[LeftAlone]


class _BlockedError(Exception):
    def __init__(self, obstacle: Obstacle, message: str) -> None:
        self.obstacle, self.message = obstacle, message


class _Wish(NamedTuple):
    finding: Finding
    one: JudgedCheck
    # The new spelling of the number behind each component that has to change.
    texts: dict[str, str]

    @property
    def numbers(self) -> dict[SourceSpan, str]:
        return {self.one.check.numbers[component]: text for component, text in self.texts.items()}


def edit_code(
    findings: Iterable[Finding],
    runs: Sequence[Results],
    read: Read,
    paths: Callable[[], Iterable[str]],
    entries: Sequence[Entry] = (),
) -> CodeEdits:
    """`findings` are those to act on, `paths` lists the project's files, and `entries` are in `tolerances.json`.

    `runs` should hold every target, since one number serves them all.
    """
    editor, wishes, left = _Editor(runs, read, paths, entries), [], []
    for finding in findings:
        try:
            with _reading():
                wishes.append(editor.wish(finding))
        except _BlockedError as blocked:
            left.append(_left(finding, blocked))
    if stale := next((item for item in left if item.obstacle is Obstacle.MOVED_ON), None):
        return CodeEdits({}, [], left + [stale._replace(finding=wish.finding) for wish in wishes])
    # A finding that loses one of its numbers no longer vouches for its others, so this goes on until none is lost.
    while True:
        groups: dict[SourceSpan, list[_Wish]] = defaultdict(list)
        for wish in wishes:
            for number in wish.numbers:
                groups[number].append(wish)
        texts = {number: max((w.numbers[number] for w in group), key=float) for number, group in groups.items()}
        files, lost = editor.attempt(groups, texts)
        if not lost:
            made = [Made(Edit(n.file, n.line, n.text, texts[n]), [w.finding for w in groups[n]]) for n in groups]
            return CodeEdits(files, sorted(made, key=lambda item: (item.edit.file, item.edit.line)), left)
        for wish in wishes:
            left += [_left(wish.finding, lost[number]) for number in wish.numbers if number in lost][:1]
        wishes = [wish for wish in wishes if lost.keys().isdisjoint(wish.numbers)]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnreadableFileError as error:
        raise _BlockedError(Obstacle.UNREADABLE, f"{error}. Check the file, or make the edit by hand.") from None


def _left(finding: Finding, blocked: _BlockedError) -> LeftAlone:
    entry_helps = finding.suggestion and blocked.obstacle is not Obstacle.MOVED_ON
    return LeftAlone(finding, blocked.obstacle, f"{blocked.message} {_ENTRY}" if entry_helps else blocked.message)


class _Editor:
    def __init__(
        self, runs: Sequence[Results], read: Read, paths: Callable[[], Iterable[str]], entries: Sequence[Entry]
    ) -> None:
        self._entries = entries
        self._results: dict[str, list[TestResult]] = defaultdict(list)
        self._named: dict[object, list[JudgedCheck]] = defaultdict(list)
        self._under: dict[SourceSpan, list[tuple[JudgedCheck, str]]] = defaultdict(list)
        self._leaning: dict[SourceSpan, JudgedCheck] = {}
        tests = judge_tests(runs, None)
        for judged in tests:
            self._results[NodeId(judged.test.id).function_name].append(judged.test)
            for one in judged.checks:
                self._named[*judged.key, one.check.name, one.check.dtype].append(one)
                for component in one.check.code.fields():
                    if number := one.check.numbers.get(component):
                        self._under[number].append((one, component))
                self._leaning.update(dict.fromkeys(one.check.leans_on, one))
        checks = [one.check for judged in tests for one in judged.checks]
        files = {NodeId(judged.test.id).file for judged in tests} | {number.file for number in self._under}
        self._mentions = SourceIndex(read, paths, files)
        self._unseen = UnseenTests(runs, tests, self._mentions)
        self._uses = NumberUses(self._mentions, self._unseen.named, {check.comparator for check in checks})
        self._limits = LimitUses(checks, self._mentions, self._uses)

    def wish(self, finding: Finding) -> _Wish:
        alike = self._named.get((finding.target, finding.test, finding.check, finding.dtype), ())
        same = [one for one in alike if one.check.stats == finding.stats]
        one = next((one for one in same if one.check.stats is finding.stats), same[0] if same else None)
        if one is None or not (finding.edit or finding.suggestion):
            way = "Only its candidate entry can be accepted." if finding.candidate else "Fix the test or the code."
            raise _BlockedError(Obstacle.NOT_VOUCHED, f"Diagnosis vouches for no new number. {way}")
        if finding.entry:
            raise _BlockedError(Obstacle.HAS_ENTRY, "An entry, not the code, sets this check's tolerance.")
        wish = _Wish(finding, one, _texts(finding, one))
        for number in wish.numbers:
            module = self._mentions.module(number.file)
            if not module.source.number_at(number) or has_moved(one.test, module):
                why = f"{number.file} has changed since the run, so nothing is edited. Run the tests again."
                raise _BlockedError(Obstacle.MOVED_ON, why)
        return wish

    def attempt(
        self, groups: dict[SourceSpan, list[_Wish]], texts: dict[SourceSpan, str]
    ) -> tuple[dict[str, bytes], dict[SourceSpan, _BlockedError]]:
        """The new files, or else the numbers that have to stay."""
        files, lost = {}, {}
        for number, group in groups.items():
            try:
                self._guard_checks(number, float(texts[number]), group)
                with _reading():
                    self._guard_uses(number)
                self._guard_ids(number)
            except _BlockedError as blocked:
                lost[number] = blocked
        for file in () if lost else sorted({number.file for number in texts}):
            own = {number: text for number, text in texts.items() if number.file == file}
            try:
                files[file] = self._mentions.module(file).source.with_numbers(own)
            except UnreadableError as error:
                lost |= dict.fromkeys(own, _BlockedError(Obstacle.UNREADABLE, f"{file} {error}. Edit it by hand."))
        return files, lost

    def _guard_checks(self, number: SourceSpan, value: float, group: Sequence[_Wish]) -> None:
        if other := self._leaning.get(number):
            raise _shared(number, "goes into the tolerance of", other)
        wishes = {id(wish.one): wish for wish in group}
        peers = {_assertion(wish.one): wish for wish in group}
        for one, component in self._under[number]:
            wish, check = wishes.get(id(one)), one.check
            new = Tolerance(**check.code.fields() | {component: value})
            if wish and component not in wish.texts:
                why = f"sets the {component} of"
            elif wish and wish.finding.edit:
                why = "" if value == float(wish.texts[component]) else "would get another value for"
            elif wish:
                weak = check.diagnosis and lost_power(check, check.diagnosis, new)
                why = "would be too wide for" if weak or value > OVERSIZED * float(wish.texts[component]) else ""
            elif (peer := peers.get(_assertion(one))) and _is_as_rough(one, component, peer, new):
                why = ""
            else:
                why = "governs a check for which nothing vouches:"
            if why:
                raise _shared(number, why, one)

    def _guard_uses(self, number: SourceSpan) -> None:
        try:
            uses = self._limits.uses_of(number)
        except StrayUseError as error:
            raise _stray(number, error.place) from None
        for module, node in (use.path[0] for use in uses):
            function = module.owner(node)
            assert isinstance(function, Function), "Any other use is stray"
            is_test = self._uses.is_test(function)
            if unseen := self._unseen.of_test(module, function) if is_test else self._unseen.of_fixture(module):
                way = "Run that too, or give the check a number of its own."
                raise _BlockedError(Obstacle.NOT_RUN, f"{_place(number)} may also govern {unseen}. {way}")
        if stray := next((use for use in uses if not self._limits.holds(use)), None):
            raise _stray(number, stray.path[0])

    def _guard_ids(self, number: SourceSpan) -> None:
        """A parametrized number is in its tests' ids. A new id loses its entries, and draws other inputs."""
        node = self._mentions.module(number.file).source.number_at(number)
        assert node, "`wish` has found it"
        has_it = re.compile(rf"\[(.*[^\w.])?{re.escape(str(node.value))}(?![\d.])")
        own = {one.test.id for one, _ in self._under[number]}
        for module, mark in self._uses.marks[node]:
            test = module.parents[mark]
            assert isinstance(mark, ast.Call) and isinstance(test, Function), "Any other mark is stray"
            ids = next((keyword.value for keyword in mark.keywords if keyword.arg == "ids"), None)
            is_computed = ids and not isinstance(ids, ast.List | ast.Tuple) and ast.unparse(ids) not in ("str", "repr")
            results = (
                one
                for one in self._results[test.name]
                if (is_computed or has_it.search(one.id)) and self._unseen.may_collect(NodeId(one.id).file, module)
            )
            at_risk = [
                *(one.id for one in results if one.id not in own or any(map(_hangs_on_its_id, one.checks))),
                *(one.test for one in self._entries if f"::{test.name}[" in one.test and has_it.search(one.test)),
            ]
            if at_risk:
                why = f"may be in the id {at_risk[0]}, which sets that test's seed and entries"
                raise _BlockedError(Obstacle.SHARED, f"{_place(number)} {why}. Give the parameters a list of `ids=`.")


def _hangs_on_its_id(check: Check) -> bool:
    is_fault = not check.passed and not (check.diagnosis and check.diagnosis.conclusion.is_rounding)
    return is_fault or check.origin == "entry"


def _texts(finding: Finding, one: JudgedCheck) -> dict[str, str]:
    check, texts = one.check, {}
    if finding.edit:
        texts[criterion_of(check).component] = finding.edit.new
    for component, value in finding.suggestion.tolerance.fields().items() if finding.suggestion else ():
        if value > check.code.fields().get(component, 0):
            number = check.numbers.get(component)
            scientific = number and "e" in number.text.lower() and value < 1
            texts[component] = format(Decimal(repr(value)).normalize(), "e") if scientific else f"{value:.15g}"
    if not texts or not all(map(is_number, texts.values())):
        raise _BlockedError(Obstacle.NOT_VOUCHED, "The offer is no plain number. Run the tests again.")
    if absent := " or ".join(sorted(texts.keys() - check.numbers.keys())):
        wanted = finding.suggestion.tolerance if finding.suggestion else texts[absent]
        raise _BlockedError(
            Obstacle.NO_NUMBER,
            f"The call at {check.file}:{check.line} has no number to change for its {absent}: it uses a default, "
            f"or works the value out. Give it {wanted} by hand.",
        )
    return texts


def _assertion(one: JudgedCheck) -> object:
    return one.check.file, one.check.line, one.check.name, one.check.dtype


def _is_as_rough(one: JudgedCheck, component: str, peer: _Wish, new: Tolerance) -> bool:
    """Whether a check passes with so much error that the new value suits it too, as with a slightly smaller input."""
    check, stats = one.check, one.check.stats
    if not (check.passed and one.asserted and check.origin == "code" and stats) or check.diagnosis:
        return False
    if peer.finding.edit and (diagnosis := peer.one.check.diagnosis) and diagnosis.proposed:
        new = diagnosis.proposed  # A floor is not spelt in the unit of its error.
    error = float(stats.max_rel) if component == "rtol" else criterion_of(check).error(stats) or 0.0
    return new.fields()[component] <= OVERSIZED * error and not too_wide(stats, check.code, new)


def _stray(number: SourceSpan, place: Place) -> _BlockedError:
    why = f"is used at {place}, where the run does not show that it is only the limit of a check"
    return _BlockedError(Obstacle.SHARED, f"{_place(number)} {why}. {_OWN_NUMBER}")


def _shared(number: SourceSpan, how: str, one: JudgedCheck) -> _BlockedError:
    where = f"{one.check.name} in {one.test.id} on {one.results.run.target}"
    return _BlockedError(Obstacle.SHARED, f"{_place(number)} also {how} {where}. {_OWN_NUMBER}")


def _place(number: SourceSpan) -> str:
    return f"The number {number.text} at {number.file}:{number.line}"
