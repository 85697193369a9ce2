"""Tests that a number in test code may govern, and that the results say too little about."""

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
    def __init__(self, runs: Sequence[Results], tests: Sequence[JudgedTest], mentions: SourceIndex) -> None:
        self._mentions = mentions
        finished = {judged.test.id for judged in tests if judged.ran_to_end}
        # A test that one target skips is seen if another ran it.
        self._unfinished = {
            judged.test.id
            for judged in tests
            if not judged.ran_to_end and (judged.test.outcome != "skipped" or judged.test.id not in finished)
        }
        # The ids, by the function's name and then by file.
        self.named: dict[str, dict[str, list[str]]] = {}
        for test in dict.fromkeys(judged.test.id for judged in tests):
            self.named.setdefault(NodeId(test).function_name, defaultdict(list))[NodeId(test).file].append(test)
        self._collected = {NodeId(judged.test.id).file for judged in tests if "::" in judged.test.id}
        whole = all(map(coverage.is_whole, coverage.by_target(runs).values()))
        self._every_parameter = whole and not any(
            may_hide_parameters(r) or (r.collection and r.collection.left_out) for r in runs
        )
        picks_files = any(".py" in arg or arg.startswith("--ignore") for r in runs for arg in r.run.args)
        self._every_file = self._every_parameter and not picks_files
        # Each names one, in words that can follow "may also govern".
        self.of_test, self.of_fixture = cache(self._of_test), cache(self._of_fixture)

    def may_collect(self, file: str, module: Module) -> bool:
        return file == module.path or self._mentions.may_import(file, module.path)

    def _of_test(self, module: Module, test: Function) -> str | None:
        """Other classes may inherit it, also in other files."""
        classes = module.classes(test)
        ids = [
            one
            for file, named in self.named.get(test.name, {}).items()
            if self.may_collect(file, module)
            for one in named
            if not classes or len(NodeId(one).names) > 1
        ]
        if not ids:
            return f"{'::'.join((module.path, *classes, test.name))}, which did not run"
        if unfinished := next((one for one in ids if one in self._unfinished), None):
            return f"{unfinished}, which did not run to its end"
        if not self._every_parameter and any("[" in one for one in ids):
            return f"parameters of {test.name} that this run left out"
        for name in () if self._every_file else classes:
            if module.reads(None, name) or self._mentions.elsewhere(module.path, name):
                return f"subclasses of {name} that this run left out"
        for other in self._mentions.collecting(module.path, classes[0] if classes else test.name):
            if other.path not in self._collected and _is_a_test_file(other.path):
                return f"{other.path}, which did not run"
        return None

    def _of_fixture(self, module: Module) -> str | None:
        """Or of another function that no test calls by name. Any test of its file may run it, or else any at all."""
        has_tests = any(module.path in files for files in self.named.values())
        tests = (test for test in self._unfinished if not has_tests or NodeId(test).file == module.path)
        if unfinished := min(tests, default=None):
            return f"{unfinished}, which did not run to its end"
        for file in () if has_tests else filter(_is_a_test_file, self._mentions.dependents(module.path)):
            functions = () if file in self._collected else self._mentions.module(file).functions
            if any(name.startswith("test") for name in functions):
                return f"{file}, which did not run"
        return None if self._every_file else "tests that this run left out"


def _is_a_test_file(file: str) -> bool:
    return stem(file).startswith("test") or stem(file).endswith("_test")


def has_moved(test: TestResult, module: Module) -> bool:
    """Whether the test's function is off its recorded line. A foreign decorator can make pytest record its own."""
    file, path = NodeId(test.id).file, NodeId(test.id).names
    # An inherited test has the line of a function in another class, which may be in another file.
    for node in module.functions.get(path[-1], ()) if path and file == module.path else ():
        if module.classes(node) == path[:-1]:
            marks = node.decorator_list
            if test.line is None or test.line == min(n.lineno for n in (node, *marks)):
                return False
            return all("mark." in ast.unparse(mark) for mark in marks)
    return False
