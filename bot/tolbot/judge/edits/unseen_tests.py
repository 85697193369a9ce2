"""Finds tests that a number in test code may govern, and that the results say too little about."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.judge.coverage import coverage
from tolbot.judge.coverage.selection import may_hide_parameters
from tolbot.judge.edits.source_index import Function, Module, SourceIndex, stem
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results, TestResult


class UnseenTests:
    """An index of the tests that ran to their end, for finding those that did not."""

    def __init__(
        self, runs: Sequence[Results], tests: Sequence[JudgedTest], sources: SourceIndex, *, of_scores: bool = False
    ) -> None:
        """With `of_scores`, a test that a score stopped counts as ended. The policy knows its rest from the base."""
        self._sources = sources
        finished = {judged.test.id for judged in tests if judged.ran_to_end}
        # A test that one target skips counts as seen if another ran it.
        self._unfinished = {
            judged.test.id
            for judged in tests
            if not (judged.ran_to_end or (of_scores and judged.test.only_misses_scores))
            and (judged.test.outcome != "skipped" or judged.test.id not in finished)
        }
        # The results on every target, by the function's name and then by file.
        self.by_function: dict[str, dict[str, list[TestResult]]] = {}
        for judged in tests:
            node_id = NodeId(judged.test.id)
            self.by_function.setdefault(node_id.function_name, defaultdict(list))[node_id.file].append(judged.test)
        self._collected = {NodeId(judged.test.id).file for judged in tests if "::" in judged.test.id}
        fully_reported = all(map(coverage.is_fully_reported, coverage.by_target(runs).values()))
        self._every_parameter = fully_reported and not any(
            may_hide_parameters(r) or (r.collection and r.collection.left_out) for r in runs
        )
        picks_files = any(".py" in arg or arg.startswith("--ignore") for r in runs for arg in r.run.args)
        self._every_file = self._every_parameter and not picks_files
        # Each describes an unseen test in words that can follow "may also govern", or returns None.
        self.of_test, self.of_fixture = cache(self._of_test), cache(self._of_fixture)

    def results_of(self, module: Module, test: Function) -> list[TestResult]:
        """Returns the results that may be of this test function: from its own file, or from one that imports it."""
        return [
            result
            for file, results in self.by_function.get(test.name, {}).items()
            if file == module.path or self._sources.may_import(file, module.path)
            for result in results
        ]

    def _of_test(self, module: Module, test: Function) -> str | None:
        """Describes a case of this test function that the results don't cover, or returns None.

        Other classes may inherit the test, also in other files.
        """
        classes = module.classes(test)
        ids = [r.id for r in self.results_of(module, test) if not classes or len(NodeId(r.id).names) > 1]
        if not ids:
            return f"{'::'.join((module.path, *classes, test.name))}, which did not run"
        if unfinished := next((test_id for test_id in ids if test_id in self._unfinished), None):
            return f"{unfinished}, which did not run to its end"
        if not self._every_parameter and any("[" in test_id for test_id in ids):
            return f"parameters of {test.name} that this run left out"
        for name in () if self._every_file else classes:
            if module.reads(None, name) or self._sources.elsewhere(module.path, name):
                return f"subclasses of {name} that this run left out"
        ran = {(NodeId(test_id).file, NodeId(test_id).names[0]) for test_id in ids}
        for other, name in self._sources.modules_collecting(module.path, classes[0] if classes else test.name):
            is_defined_there = name.startswith("Test") and any(name in names for names in other.subclasses.values())
            if is_defined_there and (other.path, name) not in ran:
                return f"{other.path}::{name}, which did not run"
            if other.path not in self._collected and _is_a_test_file(other.path):
                return f"{other.path}, which did not run"
        return None

    def _of_fixture(self, module: Module) -> str | None:
        """Describes a test that may use a fixture of this file and that the results don't cover, or returns None.

        The same goes for any other function that no test calls by name. Any test of the file may run it or, if the file
        has no tests, any test at all.
        """
        has_tests = any(module.path in files for files in self.by_function.values())
        tests = (test for test in self._unfinished if not has_tests or NodeId(test).file == module.path)
        if unfinished := min(tests, default=None):
            return f"{unfinished}, which did not run to its end"
        for file in filter(_is_a_test_file, self._sources.dependents(module.path)):
            functions = () if file in self._collected else self._sources.module(file).functions
            if any(name.startswith("test") for name in functions):
                return f"{file}, which did not run"
        return None if self._every_file else "tests that this run left out"


def _is_a_test_file(file: str) -> bool:
    return stem(file).startswith("test") or stem(file).endswith("_test")


def has_moved(test: TestResult, module: Module) -> bool:
    """Returns whether the test's function is no longer at its recorded line.

    A decorator other than a mark can make pytest record the decorator's own line, so such a test never counts as moved.
    """
    file, path = NodeId(test.id).file, NodeId(test.id).names
    # An inherited test has the line of a function in another class, which may be in another file.
    for node in module.functions.get(path[-1], ()) if path and file == module.path else ():
        if module.classes(node) == path[:-1]:
            marks = node.decorator_list
            if test.line is None or test.line == min(n.lineno for n in (node, *marks)):
                return False
            return all("mark." in ast.unparse(mark) for mark in marks)
    return False
