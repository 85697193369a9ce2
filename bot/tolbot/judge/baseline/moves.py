"""Where entries belong once their file has moved, or their test, operand or parameter has another name."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tolbot.judge.baseline.baseline import counterparts
from tolbot.judge.baseline.renames import Pair, namesakes, parameters, renamed
from tolbot.judge.core.failures import cause_of
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest, judge_tests
from tolbot.judge.policy.vetoes import own_vetoes
from tolbot.model import patterns
from tolbot.model.causes import Cause
from tolbot.model.entries import MEASURED_ON, Entry
from tolbot.model.errors import InputError
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results, TestResult
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import Tolerances

# Seeds follow a test's id, so a new name alone changes the RMS error a little.
SAME_ERROR = 1.5


class Move(NamedTuple):
    old: Entry
    new: Entry
    # The old entry still serves another test or check.
    stays: bool
    # The parameters that have another position now.
    shifted: str | None
    # A check that it would newly reach, whose diagnosis is not rounding, and that the base may not have had.
    fault: JudgedCheck | None


class _Heir(NamedTuple):
    """What has become of one of the base's tests."""

    before: TestResult
    now: TestResult
    names: dict[str, str]
    faults: list[JudgedCheck]


def find_moves(
    tolerances: Tolerances,
    tests: Sequence[JudgedTest],
    base: Sequence[JudgedTest],
    is_gone: Callable[[JudgedTest], bool],
) -> list[Move]:
    """`is_gone` says whether a test of the base that `tests` lack is really gone, and not just left out of the run."""
    heirs = _heirs([pair for pair in _lineage(tests, base, is_gone) if tolerances.for_test(pair[1].test.id)])
    if not heirs:
        return []
    served: dict[object, list[TestResult]] = defaultdict(list)
    for test in {judged.test.id: judged.test for judged in base}.values():
        for entry in tolerances.for_test(test.id):
            served[entry.key] += [test] * entry.belongs_to(test.parameters)
    ids = sorted({judged.test.id for judged in tests})
    return [move for entry in tolerances for move in _moves(entry, served[entry.key], heirs, ids)]


def after_moves(
    tolerances: Tolerances, moves: Sequence[Move], runs: Sequence[Results], settings: Settings
) -> tuple[Tolerances, list[Move], dict[int, str]]:
    """Also gives the moves that were made, and why others were refused, by their `id()`.

    The runs are judged under the new file, so no move loosens a fault or fails a check that passes.
    """
    before = [one for judged in judge_tests(runs, tolerances) for one in judged.checks] if moves else []
    refused = {id(move): _covers(move.fault, settings) for move in moves if move.fault}
    while True:
        new, made = _moved(tolerances, moves, refused)
        if not made:
            return tolerances, [], refused
        after = (one for judged in judge_tests(runs, new) for one in judged.checks)
        blamed: dict[int, str] = {}
        for was, now in zip(before, after, strict=True):
            if why := _harm(was, now, settings):
                keys = {entry.key for entry in (was.entry, now.entry, now.suspended) if entry}
                blamed |= {id(move): why for move in [m for m in made if keys & {m.old.key, m.new.key}] or made}
        if not blamed:
            return new, made, refused
        refused |= blamed


def _harm(was: JudgedCheck, now: JudgedCheck, settings: Settings) -> str | None:
    if not was.asserted or now.tolerance == was.tolerance:
        return None
    if was.passes and not now.passes:
        return f"{was.check.name} in {was.test.id} passes, and might fail then"
    is_fault = (was.fails or not was.passes) and not _cause(was, settings).is_rounding
    return _covers(was, settings) if is_fault and now.tolerance.looser_than(was.tolerance) else None


def _covers(one: JudgedCheck, settings: Settings) -> str:
    return f"it would cover a failure whose cause is {_cause(one, settings)}"


def _cause(one: JudgedCheck, settings: Settings) -> Cause:
    """As its finding has it."""
    cause = cause_of(one).cause
    is_doubted = cause.is_rounding and not all(veto.reason.cause.is_rounding for veto in own_vetoes(one, settings))
    return Cause.UNVERIFIED if is_doubted else cause


def _moved(tolerances: Tolerances, moves: Sequence[Move], refused: Container[int]) -> tuple[Tolerances, list[Move]]:
    """No move displaces an entry that is in its right place."""
    stuck = {move.old.key for move in moves if move.stays or id(move) in refused}
    leaving = {move.old.key for move in moves if not move.stays and id(move) not in refused}
    held = {entry.key: entry for entry in tolerances if entry.key not in leaving}

    def is_free(move: Move) -> bool:
        holder = held.get(move.new.key)
        return holder is None or (move.shifted is not None and move.shifted not in (holder.measured_on or ()))

    made = [move for move in moves if id(move) not in refused and is_free(move)]
    return tolerances.changed(map(_stamped, made), [move.old for move in made if move.old.key not in stuck]), made


def followed(base: Tolerances, head: Tolerances, moves: Sequence[Move]) -> Tolerances:
    """The base's entries, moved as far as the change has moved them. Against these, a move is no change."""
    now = {entry.key: entry for entry in head}
    made = [move for move in moves if move.new.key in now and not move.fault]
    gone = [move.old for move in made if not move.stays and now.get(move.old.key) != move.old]
    try:
        return base.changed((move.new for move in made), gone) if made else base
    except InputError:  # It ties with an entry that the change removes.
        return base


def _lineage(
    tests: Sequence[JudgedTest], base: Sequence[JudgedTest], is_gone: Callable[[JudgedTest], bool]
) -> Iterator[Pair]:
    same, ids = namesakes(tests, base), {judged.test.id for judged in tests}
    pairs = [(judged, same[judged.key]) for judged in tests if judged.key in same]
    taken = {id(before) for _, before in pairs}
    gone = [judged for judged in base if id(judged) not in taken and judged.test.id not in ids and is_gone(judged)]
    new = [judged for judged in tests if judged.key not in same]
    for judged, before in (*pairs, *renamed(new, gone, [judged for judged, _ in pairs])):
        now, then = judged.test, before.test
        if now.parameters and then.parameters:
            alike = parameters(now) == parameters(then)
        else:
            alike = NodeId(now.id).parameters == NodeId(then.id).parameters
        if alike:
            yield judged, before


def _heirs(pairs: Sequence[Pair]) -> dict[str, _Heir]:
    """By the base's id, for those that changed. One target speaks for all, so an entry for an absent one moves too."""
    heirs: dict[str, _Heir] = {}
    for judged, base in pairs:
        heir = heirs.setdefault(base.test.id, _Heir(base.test, judged.test, {}, []))
        names = {one.check.name for one in judged.checks}
        for one, before in counterparts(judged, base):
            if before and before.check.name not in names and _is_same_check(one, before):
                heir.names.setdefault(before.check.name, one.check.name)
            if _is_new_fault(one, before):
                heir.faults.append(one)
    return {test: heir for test, heir in heirs.items() if heir.names or heir.now.id != test}


def _is_same_check(one: JudgedCheck, before: JudgedCheck) -> bool:
    now, then = ((c.dtype, c.code, c.stats and c.stats.shape) for c in (one.check, before.check))
    return now == then


def _is_new_fault(one: JudgedCheck, before: JudgedCheck | None) -> bool:
    """The base's checks passed, so it has no diagnosis. Only the same test with the same error shows the same fault."""
    if not one.check.diagnosis or cause_of(one).cause.is_rounding:
        return False
    if not before or not (now := one.check.stats) or not (then := before.check.stats):
        return True
    name, old_name = (NodeId(side.test.id).function_name for side in (one, before))
    return name != old_name or now.rmse > SAME_ERROR * then.rmse or then.rmse > SAME_ERROR * now.rmse


def _moves(entry: Entry, served: Sequence[TestResult], heirs: dict[str, _Heir], ids: list[str]) -> Iterator[Move]:
    own = [heirs[test.id] for test in served if test.id in heirs]
    rightful = {heirs[test.id].now.id if test.id in heirs else test.id for test in served}
    # A pattern moves as a pattern only if it then reaches no stranger.
    moved = {heir.before.id: _test_pattern(entry.test, heir) for heir in own}
    wide = {p for p in {*moved.values()} - {entry.test} if not rightful.issuperset(_matching(p, ids))}
    places: dict[tuple[str, str | None], list[_Heir]] = defaultdict(list)
    for heir in own:
        test = moved[heir.before.id]
        for check in _check_patterns(entry.check, heir):
            places[patterns.escape(heir.now.id) if test in wide else test, check].append(heir)
    stays = places.pop((entry.test, entry.check), None) is not None or len(own) < len(served)
    for (test, check), group in places.items():
        new = replace(entry, test=test, check=check)
        fault = next((one for heir in group for one in heir.faults if new.reaches(one.scope)), None)
        now, before = group[0].now, group[0].before
        shifted = (
            now.parameters if now.id != before.id and NodeId(now.id).function == NodeId(before.id).function else None
        )
        yield Move(entry, new, stays, shifted, None if entry.waive else fault)


def _matching(pattern: str, ids: list[str]) -> Iterator[str]:
    """`ids` are sorted."""
    start = patterns.pieces(pattern)[0]
    for index in range(bisect_left(ids, start), len(ids)):
        if not ids[index].startswith(start):
            return
        if patterns.matches(pattern, ids[index]):
            yield ids[index]


def _test_pattern(pattern: str, heir: _Heir) -> str:
    """Swaps the longest start of the id that the pattern spells out: the function, a class, or the file."""
    if patterns.matches(pattern, heir.now.id):
        return pattern
    old, new = NodeId(heir.before.id).function, NodeId(heir.now.id).function
    starts = zip(*((name, name.rpartition("::")[0], NodeId(name).file) for name in (old, new)), strict=True)
    for was, now in starts if patterns.is_pattern(pattern) else ():
        moved = patterns.escape(now) + pattern.removeprefix(patterns.escape(was))
        if pattern.startswith(patterns.escape(was)) and patterns.matches(moved, heir.now.id):
            return moved
    return patterns.escape(heir.now.id)


def _check_patterns(check: str | None, heir: _Heir) -> set[str | None]:
    if check is None:
        return {None}
    pattern = patterns.check_pattern(check)
    reached = {one.name for one in heir.before.checks} | heir.names.keys()
    names = [heir.names.get(name, name) for name in reached if patterns.matches(pattern, name)]
    return {check if patterns.matches(pattern, name) else patterns.escape_check(name) for name in names} or {check}


def _stamped(move: Move) -> Entry:
    """An entry that doesn't say what it was measured on would move again with each `apply`."""
    if move.shifted is None or move.new.measured_on:
        return move.new
    return replace(move.new, evidence={**(move.new.evidence or {}), MEASURED_ON: [move.shifted]})
