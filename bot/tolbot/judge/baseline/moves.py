"""Moves entries along when their file has moved, or their test, operand or parameter has been renamed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tolbot.judge.baseline.baseline import counterparts
from tolbot.judge.baseline.renames import MatchedTests, match_by_id, match_renamed, parameter_key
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

# RMS errors within this factor count as the same. Seeds depend on a test's id, so a rename changes the error a little.
SAME_ERROR_FACTOR = 1.5


class Move(NamedTuple):
    """An entry, and what it becomes in order to follow a moved or renamed test or check."""

    old: Entry
    new: Entry
    # Whether the old entry is kept, because it still applies to another test or check.
    keeps_old: bool
    # The test's parameters, if it is their position that changed.
    shifted_parameters: str | None
    # A check that the new entry would cover, with a fault that is not rounding and that the base may not have had.
    fault: JudgedCheck | None


class _Successor(NamedTuple):
    """What has become of one of the base's tests."""

    before: TestResult
    now: TestResult
    # The new name of each renamed check, by its old name.
    names: dict[str, str]
    faults: list[JudgedCheck]


def find_moves(
    tolerances: Tolerances,
    tests: Sequence[JudgedTest],
    base: Sequence[JudgedTest],
    is_gone: Callable[[JudgedTest], bool],
) -> list[Move]:
    """Returns the moves that would make the entries follow their tests and checks from the base to the change.

    `is_gone` says whether a test of the base that `tests` lack is really gone, and not just left out of the run.
    """
    successors = _successors(
        [pair for pair in _same_tests(tests, base, is_gone) if tolerances.for_test(pair[1].test.id)]
    )
    if not successors:
        return []
    served: dict[object, list[TestResult]] = defaultdict(list)
    for test in {judged.test.id: judged.test for judged in base}.values():
        for entry in tolerances.for_test(test.id):
            served[entry.key] += [test] * entry.matches_parameters(test.parameters)
    ids = sorted({judged.test.id for judged in tests})
    return [move for entry in tolerances for move in _moves(entry, served[entry.key], successors, ids)]


def apply_moves(
    tolerances: Tolerances, moves: Sequence[Move], runs: Sequence[Results], settings: Settings
) -> tuple[Tolerances, list[Move], dict[int, str]]:
    """Returns the new entries, the moves that were made, and why each refused move was refused, by its `id()`.

    The runs are judged under the new entries, so that no move loosens a fault or fails a check that passes.
    """
    before = [judged for judged_test in judge_tests(runs, tolerances) for judged in judged_test.checks] if moves else []
    faults = [judged for judged in before if _is_fault(judged, settings)]
    refused = {
        id(move): _covers_message(fault, settings)
        for move in moves
        if (fault := move.fault or _fault_on_another_target(move.new, faults, before))
    }
    while True:
        new, made = _moved(tolerances, moves, refused)
        if not made:
            return tolerances, [], refused
        after = (judged for judged_test in judge_tests(runs, new) for judged in judged_test.checks)
        blamed: dict[int, str] = {}
        for was, now in zip(before, after, strict=True):
            if why := _why_harmful(was, now, settings):
                keys = {entry.key for entry in (was.entry, now.entry, now.suspended) if entry}
                blamed |= {id(move): why for move in [m for m in made if keys & {m.old.key, m.new.key}] or made}
        if not blamed:
            return new, made, refused
        refused |= blamed


def _why_harmful(was: JudgedCheck, now: JudgedCheck, settings: Settings) -> str | None:
    """Returns why a check's change of tolerance is unsafe, or None if it is safe."""
    if not was.asserted or now.tolerance == was.tolerance:
        return None
    if was.passes and not now.passes:
        return f"{was.check.name} in {was.test.id} passes, and might fail after the move"
    is_covered = _is_fault(was, settings) and now.tolerance.looser_than(was.tolerance)
    return _covers_message(was, settings) if is_covered else None


def _is_fault(judged: JudgedCheck, settings: Settings) -> bool:
    fails = judged.asserted and (judged.fails or not judged.passes)
    return fails and not _reported_cause(judged, settings).is_rounding


def _fault_on_another_target(
    entry: Entry, faults: Sequence[JudgedCheck], checks: Sequence[JudgedCheck]
) -> JudgedCheck | None:
    """Returns a fault that the entry's check has on another target, if no run shows the check on the entry's own."""
    if entry.waive:
        return None
    anywhere = replace(entry, dtype=None, device=None, chip=None, mode=None)
    fault = next((judged for judged in faults if anywhere.reaches(judged.scope)), None)
    return fault if fault and not any(entry.reaches(judged.scope) for judged in checks) else None


def _covers_message(judged: JudgedCheck, settings: Settings) -> str:
    return f"it would cover a failure whose cause is {_reported_cause(judged, settings)}"


def _reported_cause(judged: JudgedCheck, settings: Settings) -> Cause:
    """Returns the cause that the check's finding has. A veto can turn rounding into `unverified`."""
    cause = cause_of(judged).cause
    is_vetoed = cause.is_rounding and not all(veto.reason.cause.is_rounding for veto in own_vetoes(judged, settings))
    return Cause.UNVERIFIED if is_vetoed else cause


def _moved(tolerances: Tolerances, moves: Sequence[Move], refused: Container[int]) -> tuple[Tolerances, list[Move]]:
    """Returns the new entries and the moves that were made. No move displaces an entry that is in its right place."""
    kept = {move.old.key for move in moves if move.keeps_old or id(move) in refused}
    leaving = {move.old.key for move in moves if not move.keeps_old and id(move) not in refused}
    staying = {entry.key: entry for entry in tolerances if entry.key not in leaving}

    def is_free(move: Move) -> bool:
        holder = staying.get(move.new.key)
        return holder is None or (
            move.shifted_parameters is not None and move.shifted_parameters not in (holder.measured_on or ())
        )

    made = [move for move in moves if id(move) not in refused and is_free(move)]
    return tolerances.with_changes(
        map(_with_measured_on, made), [move.old for move in made if move.old.key not in kept]
    ), made


def base_after_moves(base: Tolerances, head: Tolerances, moves: Sequence[Move]) -> Tolerances:
    """Returns the base's entries, with those moves applied that the change has made.

    Compared with these, a moved entry is no change.
    """
    now = {entry.key: entry for entry in head}
    made = [move for move in moves if move.new.key in now and not move.fault]
    gone = [move.old for move in made if not move.keeps_old and now.get(move.old.key) != move.old]
    try:
        return base.with_changes((move.new for move in made), gone) if made else base
    except InputError:  # A moved entry ties with one that the change removes.
        return base


def _same_tests(
    tests: Sequence[JudgedTest], base: Sequence[JudgedTest], is_gone: Callable[[JudgedTest], bool]
) -> Iterator[MatchedTests]:
    """Pairs each test with the base's test that it came from, by id or by a rename, if their parameters match."""
    same, ids = match_by_id(tests, base), {judged.test.id for judged in tests}
    pairs = [(judged, same[judged.key]) for judged in tests if judged.key in same]
    taken = {id(before) for _, before in pairs}
    gone = [judged for judged in base if id(judged) not in taken and judged.test.id not in ids and is_gone(judged)]
    new = [judged for judged in tests if judged.key not in same]
    for judged, before in (*pairs, *match_renamed(new, gone, [judged for judged, _ in pairs])):
        now, then = judged.test, before.test
        if now.parameters and then.parameters:
            alike = parameter_key(now) == parameter_key(then)
        else:
            alike = NodeId(now.id).parameters == NodeId(then.id).parameters
        if alike:
            yield judged, before


def _successors(pairs: Sequence[MatchedTests]) -> dict[str, _Successor]:
    """Maps the base's id of each test that has a new id, or a renamed check, to what became of it.

    One target speaks for all, so an entry for an absent target moves too.
    """
    successors: dict[str, _Successor] = {}
    for judged_test, base in pairs:
        successor = successors.setdefault(base.test.id, _Successor(base.test, judged_test.test, {}, []))
        names = {judged.check.name for judged in judged_test.checks}
        for judged, before in counterparts(judged_test, base):
            if before and before.check.name not in names and _is_same_check(judged, before):
                successor.names.setdefault(before.check.name, judged.check.name)
            if _is_new_fault(judged, before):
                successor.faults.append(judged)
    return {test: successor for test, successor in successors.items() if successor.names or successor.now.id != test}


def _is_same_check(judged: JudgedCheck, before: JudgedCheck) -> bool:
    """Returns whether two checks have the same dtype, shape and tolerance in the code, whatever their names."""
    now, then = ((c.dtype, c.code_tolerance, c.stats and c.stats.shape) for c in (judged.check, before.check))
    return now == then


def _is_new_fault(judged: JudgedCheck, before: JudgedCheck | None) -> bool:
    """Returns whether the check has a diagnosed fault that the base may not have had.

    The base's checks passed, so they have no diagnosis. Only the same test with the same error shows the same fault.
    """
    if not judged.check.diagnosis or cause_of(judged).cause.is_rounding:
        return False
    if not before or not (now := judged.check.stats) or not (then := before.check.stats):
        return True
    name, old_name = (NodeId(version.test.id).function_name for version in (judged, before))
    return name != old_name or now.rmse > SAME_ERROR_FACTOR * then.rmse or then.rmse > SAME_ERROR_FACTOR * now.rmse


def _moves(
    entry: Entry, served: Sequence[TestResult], successors: dict[str, _Successor], ids: list[str]
) -> Iterator[Move]:
    """Yields the moves of one entry. `served` are the base's tests that it applied to, and `ids` are the change's."""
    changed = [successors[test.id] for test in served if test.id in successors]
    served_ids = {successors[test.id].now.id if test.id in successors else test.id for test in served}
    # A pattern moves as a pattern only if it then matches no test that it did not serve before.
    moved = {successor.before.id: _test_pattern(entry.test, successor) for successor in changed}
    too_wide = {p for p in {*moved.values()} - {entry.test} if not served_ids.issuperset(_matching(p, ids))}
    places: dict[tuple[str, str | None], list[_Successor]] = defaultdict(list)
    for successor in changed:
        test = moved[successor.before.id]
        for check in _check_patterns(entry.check, successor):
            places[patterns.escape(successor.now.id) if test in too_wide else test, check].append(successor)
    stays = places.pop((entry.test, entry.check), None) is not None or len(changed) < len(served)
    for (test, check), group in places.items():
        new = replace(entry, test=test, check=check)
        fault = next((judged for successor in group for judged in successor.faults if new.reaches(judged.scope)), None)
        now, before = group[0].now, group[0].before
        shifted = (
            now.parameters if now.id != before.id and NodeId(now.id).function == NodeId(before.id).function else None
        )
        yield Move(entry, new, stays, shifted, None if entry.waive else fault)


def _matching(pattern: str, ids: list[str]) -> Iterator[str]:
    """Yields the ids that match the pattern. `ids` must be sorted."""
    prefix = patterns.pieces(pattern)[0]
    for index in range(bisect_left(ids, prefix), len(ids)):
        if not ids[index].startswith(prefix):
            return
        if patterns.matches(pattern, ids[index]):
            yield ids[index]


def _test_pattern(pattern: str, successor: _Successor) -> str:
    """Returns the entry's test pattern, adapted to match the test's new id.

    It replaces the longest prefix of the id that the pattern spells out: the function, a class, or the file.
    """
    if patterns.matches(pattern, successor.now.id):
        return pattern
    old, new = NodeId(successor.before.id).function, NodeId(successor.now.id).function
    prefixes = zip(*((name, name.rpartition("::")[0], NodeId(name).file) for name in (old, new)), strict=True)
    for was, now in prefixes if patterns.is_pattern(pattern) else ():
        moved = patterns.escape(now) + pattern.removeprefix(patterns.escape(was))
        if pattern.startswith(patterns.escape(was)) and patterns.matches(moved, successor.now.id):
            return moved
    return patterns.escape(successor.now.id)


def _check_patterns(check: str | None, successor: _Successor) -> set[str | None]:
    """Returns the `check` patterns that an entry needs in order to match the same checks under their new names."""
    if check is None:
        return {None}
    pattern = patterns.check_pattern(check)
    reached = {measured.name for measured in successor.before.checks} | successor.names.keys()
    names = [successor.names.get(name, name) for name in reached if patterns.matches(pattern, name)]
    return {check if patterns.matches(pattern, name) else patterns.escape_check(name) for name in names} or {check}


def _with_measured_on(move: Move) -> Entry:
    """Returns the move's new entry, with `measured_on` added if its parameters changed position.

    An entry that doesn't say what it was measured on would move again with each `apply`.
    """
    if move.shifted_parameters is None or move.new.measured_on:
        return move.new
    return replace(move.new, evidence={**(move.new.evidence or {}), MEASURED_ON: [move.shifted_parameters]})
