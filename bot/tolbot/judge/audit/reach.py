"""Decides whether the runs saw everything that an entry applies to. An audit says nothing about other entries."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.judge.coverage import coverage
from tolbot.judge.coverage.selection import may_hide_parameters
from tolbot.model import patterns
from tolbot.model.device_specs import TOOLKITS
from tolbot.model.entries import Entry
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import Tolerances


def file_of(test: str) -> str:
    """Returns the file of a test id. For a pattern, only the text before the first wildcard counts."""
    return NodeId(patterns.pieces(test)[0]).file


class Reach:
    """An index of the tests, targets and dtypes that ran, for comparison with an entry's scope."""

    def __init__(
        self,
        runs: Sequence[Results],
        tests: Sequence[JudgedTest],
        tolerances: Tolerances,
        settings: Settings,
        files: Collection[str] | None,
    ) -> None:
        self._targets = coverage.by_target(runs)
        self._absent_targets = [target for name, target in settings.targets.items() if name not in self._targets]
        self._files = files
        self._sorted_left_out: dict[int, list[str]] = {}
        self._seen_files = {(judged_test.key[0], NodeId(judged_test.test.id).file) for judged_test in tests}
        self._dtypes = {judged.check.dtype or "" for judged_test in tests for judged in judged_test.checks}
        self._dtypes_of: dict[str, set[str]] = defaultdict(set)
        self._tests: dict[object, list[JudgedTest]] = defaultdict(list)
        self._ids = {judged_test.key: judged_test for judged_test in tests}
        for judged_test in tests:
            self._dtypes_of[NodeId(judged_test.test.id).function].update(
                judged.check.dtype or "" for judged in judged_test.checks
            )
            for entry in tolerances.for_test(judged_test.test.id):
                self._tests[entry.key].append(judged_test)

    def tests_of(self, entry: Entry) -> list[JudgedTest]:
        return self._tests.get(entry.key, [])

    def reaches_a_check(self, entry: Entry) -> bool:
        """Returns whether the entry could govern a measured check, even if another entry overrides it there."""
        return any(
            judged.check.governed and judged.tolerance.same_rule(entry.tolerance) and entry.reaches(judged.scope)
            for judged_test in self.tests_of(entry)
            for judged in judged_test.checks
        )

    def saw_all(self, entry: Entry) -> bool:
        """Returns whether every target and test that the entry may apply to ran to its end."""
        for target in self._absent_targets:
            if (target.device == "auto" or _matches(entry.device, target.device)) and _matches(entry.mode, target.mode):
                return False
        tests = self.tests_of(entry)
        reached = {
            judged_test.key[0]
            for judged_test in tests
            if any(entry.reaches(judged.scope) for judged in judged_test.checks)
        }
        targets = [name for name, runs in self._targets.items() if name in reached or _runs_on(entry, runs)]
        if not targets or not self._ran_dtype(entry):
            return False
        on_targets = [judged_test for judged_test in tests if judged_test.key[0] in targets]
        finished = {judged_test.test.id for judged_test in on_targets if judged_test.ran_to_end}
        if not all(j.ran_to_end or (j.test.outcome == "skipped" and j.test.id in finished) for j in on_targets):
            return False
        present = set() if patterns.is_pattern(entry.test) else {judged_test.key[0] for judged_test in on_targets}
        return self._ran_toolkits(entry) and all(name in present or self._collected(entry, name) for name in targets)

    def _ran_dtype(self, entry: Entry) -> bool:
        """Returns whether a check ran in the entry's dtype.

        An option such as `--dtype=float32` can leave out a test's other parameters, and nothing records that.
        """
        seen = self._dtypes_of.get(NodeId(entry.test).function) if "[" in entry.test else None
        return any(_matches(entry.dtype, dtype) for dtype in seen or self._dtypes)

    def _ran_toolkits(self, entry: Entry) -> bool:
        """Returns whether each toolkit that the entry's evidence names, such as CUDA, was on some machine.

        An entry with a wide scope may still say in its evidence what it was written for.
        """
        machines = [results.run.machine for runs in self._targets.values() for results in runs]
        needed = set(TOOLKITS) & (entry.evidence or {}).keys()
        return all(any(getattr(machine, name, None) for machine in machines) for name in needed)

    def _collected(self, entry: Entry, target: str) -> bool:
        """Returns whether this target would have run every test that the entry names, had there been one."""
        runs, file = self._targets[target], file_of(entry.test)
        if (
            not coverage.is_fully_reported(runs) or (target, file) in self._ids
        ):  # The file itself was skipped or broken.
            return False
        prefix = patterns.pieces(entry.test)[0]
        names_file = "::" in prefix
        if names_file and self._files is not None and (target, file) not in self._seen_files:
            return file not in self._files
        seen = names_file and (target, file) in self._seen_files
        return any(
            _selects_file(results, file, seen) and not self._may_be_deselected(results, prefix) for results in runs
        )

    def _may_be_deselected(self, results: Results, prefix: str) -> bool:
        """Returns whether a test that was collected, but not selected, may have an id with this prefix."""
        if not results.collection or not (left_out := results.collection.left_out):
            return False
        if NodeId(prefix).function in left_out or NodeId(prefix).file in left_out:
            return True
        if id(results) not in self._sorted_left_out:
            self._sorted_left_out[id(results)] = sorted(left_out)
        names = self._sorted_left_out[id(results)]
        after = bisect_left(names, prefix)
        return after < len(names) and names[after].startswith(prefix)


def _selects_file(results: Results, file: str, seen: bool) -> bool:
    """Returns whether pytest's arguments select the whole file. `seen` says that some of its tests were in the run."""
    args = results.collection.filters if results.collection else results.run.args
    if may_hide_parameters(results) or "--lf" in args or any("::" in arg for arg in args):
        return False
    if seen:
        return True
    if any(arg.startswith("--ignore") for arg in args):
        return False
    paths = [arg.removeprefix("./").rstrip("/") for arg in args if not arg.startswith("-") and not arg.isdigit()]
    return not paths or any(path in ("", ".", file) or file.startswith(f"{path}/") for path in paths)


def _runs_on(entry: Entry, runs: Sequence[Results]) -> bool:
    """Returns whether the entry's device, chip and mode match any of the runs."""
    for results in runs:
        machine = results.run.machine
        hardware = not machine or (_matches(entry.device, machine.device) and _matches(entry.chip, machine.chip))
        if hardware and _matches(entry.mode, results.run.mode):
            return True
    return False


def _matches(pattern: str | None, value: str) -> bool:
    return pattern is None or patterns.matches(pattern, value)
