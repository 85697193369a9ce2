"""Tests that a number in test code may govern, and that the results say too little about."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tolbot.judge import coverage
from tolbot.judge.judged import JudgedTest
from tolbot.judge.number_uses import Function, Part, parts_of, parts_reached
from tolbot.judge.python_source import PythonSource
from tolbot.judge.selection import may_hide_parameters
from tolbot.model.results import Results, TestResult


class UnseenTests:
    def __init__(
        self, runs: Sequence[Results], tests: Sequence[JudgedTest], source: Callable[[str], PythonSource | None]
    ) -> None:
        self._source = source
        self._finished = {judged.test.id for judged in tests if judged.ran_to_end}
        # A test that one target skips is seen if another ran it.
        self._unfinished = {
            judged.test.id
            for judged in tests
            if not judged.ran_to_end and (judged.test.outcome != "skipped" or judged.test.id not in self._finished)
        }
        # The ids of each file, by function.
        self._in_file: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for test in dict.fromkeys(judged.test.id for judged in tests):
            file, *_, function = _path(test)
            self._in_file[file][function].append(test)
        whole = all(map(coverage.is_whole, coverage.by_target(runs).values()))
        self._every_parameter = whole and not any(
            may_hide_parameters(r) or (r.collection and r.collection.left_out) for r in runs
        )
        picks_files = any(".py" in arg or arg.startswith("--ignore") for r in runs for arg in r.run.args)
        self._every_file = self._every_parameter and not picks_files

    def first(self, file: str, source: PythonSource, number: ast.Constant) -> str | None:
        """Names one, in words that can follow "may also govern"."""
        parts = parts_reached(source, number)
        if unseen := next(self._among(file, parts), None):
            return unseen
        shared = {name for part in parts if not self._is_test(file, part) for name in part.names}
        if file not in self._in_file and not self._every_file:
            return "tests of other files that this run left out"
        others = {test.partition("::")[0] for test in self._unfinished} - {file} if shared else set()
        for other in sorted(others):
            if (theirs := self._source(other)) is None:
                return f"{other}, which cannot be read"
            imports = (node for node in theirs.parents if isinstance(node, ast.Import | ast.ImportFrom))
            module = file.rpartition("/")[2].removesuffix(".py")
            sees = file not in self._in_file or any(module in ast.unparse(node) for node in imports)
            if sees and (unseen := next(self._among(other, parts_reached(theirs, None, shared)), None)):
                return unseen
        return None

    def _among(self, file: str, parts: Sequence[Part]) -> Iterator[str]:
        for part in parts:
            if not isinstance(part.node, Function) or not self._is_test(file, part):
                continue
            ids = self._ids(file, part)
            if not ids and file in self._in_file:
                yield f"{'::'.join((file, *part.classes, part.node.name))}, which did not run"
            yield from (f"{test}, which did not run to its end" for test in ids if test in self._unfinished)
            if not self._every_parameter and any("[" in test for test in ids):
                yield f"parameters of {part.node.name} that this run left out"

    def _is_test(self, file: str, part: Part) -> bool:
        return isinstance(part.node, Function) and (part.node.name.startswith("test") or bool(self._ids(file, part)))

    def _ids(self, file: str, part: Part) -> list[str]:
        """A class that pytest doesn't collect by name may lend its tests to others."""
        named = [test for name in part.names for test in self._in_file.get(file, {}).get(name, ())]
        own = [test for test in named if _path(test)[1:-1] == part.classes]
        return own if not part.classes or (not own and part.classes[-1].startswith("Test")) else named


def has_moved(test: TestResult, source: PythonSource) -> bool:
    """Whether the test's function is off its recorded line. A foreign decorator can make pytest record its own."""
    for part in parts_of(source.tree.body):
        if isinstance(node := part.node, Function) and (*part.classes, node.name) == _path(test.id)[1:]:
            marks = node.decorator_list
            if test.line is None or test.line == min(n.lineno for n in (node, *marks)):
                return False
            return all("mark." in ast.unparse(mark) for mark in marks)
    return False


def _path(test: str) -> tuple[str, ...]:
    file, _, name = test.partition("::")
    return file, *name.partition("[")[0].split("::")
