"""Whether some runs saw all that an entry reaches. An audit says nothing about the rest."""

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
    """Of a pattern, only the literal start counts."""
    return NodeId(patterns.pieces(test)[0]).file


class Reach:
    def __init__(
        self,
        runs: Sequence[Results],
        tests: Sequence[JudgedTest],
        tolerances: Tolerances,
        settings: Settings,
        files: Collection[str] | None,
    ) -> None:
        self._targets = coverage.by_target(runs)
        self._absent = [target for name, target in settings.targets.items() if name not in self._targets]
        self._files = files
        self._names: dict[int, list[str]] = {}
        self._seen_files = {(judged.key[0], NodeId(judged.test.id).file) for judged in tests}
        self._dtypes = {one.check.dtype or "" for judged in tests for one in judged.checks}
        self._dtypes_of: dict[str, set[str]] = defaultdict(set)
        self._tests: dict[object, list[JudgedTest]] = defaultdict(list)
        self._ids = {judged.key: judged for judged in tests}
        for judged in tests:
            self._dtypes_of[NodeId(judged.test.id).function].update(one.check.dtype or "" for one in judged.checks)
            for entry in tolerances.for_test(judged.test.id):
                self._tests[entry.key].append(judged)

    def tests_of(self, entry: Entry) -> list[JudgedTest]:
        return self._tests.get(entry.key, [])

    def reaches_a_check(self, entry: Entry) -> bool:
        return any(
            one.check.governed and one.tolerance.same_rule(entry.tolerance) and entry.reaches(one.scope)
            for judged in self.tests_of(entry)
            for one in judged.checks
        )

    def saw_all(self, entry: Entry) -> bool:
        for target in self._absent:
            if (target.device == "auto" or _fits(entry.device, target.device)) and _fits(entry.mode, target.mode):
                return False
        tests = self.tests_of(entry)
        reached = {judged.key[0] for judged in tests if any(entry.reaches(one.scope) for one in judged.checks)}
        targets = [name for name, runs in self._targets.items() if name in reached or _runs_on(entry, runs)]
        if not targets or not self._ran_dtype(entry):
            return False
        own = [judged for judged in tests if judged.key[0] in targets]
        finished = {judged.test.id for judged in own if judged.ran_to_end}
        if not all(j.ran_to_end or (j.test.outcome == "skipped" and j.test.id in finished) for j in own):
            return False
        present = set() if patterns.is_pattern(entry.test) else {judged.key[0] for judged in own}
        return self._same_hardware(entry) and all(name in present or self._collected(entry, name) for name in targets)

    def _ran_dtype(self, entry: Entry) -> bool:
        """An option such as `--dtype=float32` can leave out a test's other parameters, and nothing records that."""
        seen = self._dtypes_of.get(NodeId(entry.test).function) if "[" in entry.test else None
        return any(_fits(entry.dtype, dtype) for dtype in seen or self._dtypes)

    def _same_hardware(self, entry: Entry) -> bool:
        """An entry with a wide scope may still say in its evidence what it was written for."""
        machines = [results.run.machine for runs in self._targets.values() for results in runs]
        needed = set(TOOLKITS) & (entry.evidence or {}).keys()
        return all(any(getattr(machine, name, None) for machine in machines) for name in needed)

    def _collected(self, entry: Entry, target: str) -> bool:
        """Whether this target would have run every test that the entry names, had there been one."""
        runs, file = self._targets[target], file_of(entry.test)
        if not coverage.is_whole(runs) or (target, file) in self._ids:  # The file itself was skipped or broken.
            return False
        start = patterns.pieces(entry.test)[0]
        whole_file = "::" in start
        if whole_file and self._files is not None and (target, file) not in self._seen_files:
            return file not in self._files
        seen = whole_file and (target, file) in self._seen_files
        return any(_includes(results, file, seen) and not self._left_out(results, start) for results in runs)

    def _left_out(self, results: Results, start: str) -> bool:
        """Whether a test that was collected, but not selected, may have an id with this start."""
        if not results.collection or not (left_out := results.collection.left_out):
            return False
        if NodeId(start).function in left_out or NodeId(start).file in left_out:
            return True
        if id(results) not in self._names:
            self._names[id(results)] = sorted(left_out)
        names = self._names[id(results)]
        after = bisect_left(names, start)
        return after < len(names) and names[after].startswith(start)


def _includes(results: Results, file: str, seen: bool) -> bool:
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
    for results in runs:
        machine = results.run.machine
        hardware = not machine or (_fits(entry.device, machine.device) and _fits(entry.chip, machine.chip))
        if hardware and _fits(entry.mode, results.run.mode):
            return True
    return False


def _fits(pattern: str | None, value: str) -> bool:
    return pattern is None or patterns.matches(pattern, value)
