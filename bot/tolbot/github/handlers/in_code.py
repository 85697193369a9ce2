"""Changes numbers in test code for an approval, under `approve-in-code`. The files are parsed, and never run."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tolbot.github.api.client import Client
from tolbot.github.results import approvals
from tolbot.github.results.revisions import tolerances_at
from tolbot.judge.edits.code_edits import CodeEdits, edit_code
from tolbot.judge.edits.python_source import MAX_BYTES, PythonSource
from tolbot.model.findings import Finding
from tolbot.model.results import Results

# Reading a file costs a request.
MAX_FILES = 100


class Edited(NamedTuple):
    """The changes that an approval makes to test code."""

    edits: CodeEdits
    # The original content of each file that was read.
    before: dict[str, bytes]
    # Grants for the loosenings that the next run will show.
    grants: set[str]

    @property
    def fixed_ids(self) -> set[str]:
        """Returns the IDs of the findings that the edits fix."""
        return {finding.id for made in self.edits.made for finding in made.findings}


NO_EDITS = Edited(CodeEdits({}, [], []), {}, set())


def edit_numbers(client: Client, head: str, findings: Sequence[Finding], runs: Sequence[Results]) -> Edited:
    """Works out the edits that fix the findings in the test files at commit `head`. It commits nothing."""
    before: dict[str, bytes] = {}

    @cache
    def read(name: str) -> bytes | None:
        blob = client.tree(head).get(client.project.path(name))
        if blob and blob.is_regular_file and blob.size <= MAX_BYTES and len(before) < MAX_FILES:
            with suppress(UnicodeDecodeError):  # GitHub takes a tree's contents as text.
                before[name] = client.blob(blob.sha).decode().encode()
        return before.get(name)

    def paths() -> list[str]:
        folder = client.project.path("")
        return [path.removeprefix(folder) for path in client.tree(head) if path.startswith(folder)]

    offered = [finding for finding in findings if finding.suggestion or finding.edit]
    edits = edit_code(offered, runs, read, paths, tolerances_at(client, head)[0].entries)
    return Edited(edits, before, set(_grants(edits, before, runs)))


def _grants(edits: CodeEdits, before: dict[str, bytes], runs: Sequence[Results]) -> Iterator[str]:
    """Yields a grant for each check that uses a changed number.

    `edit_code` has made sure that the new value suits them all.
    """
    old = {name: PythonSource(before[name]) for name in edits.files}
    values: dict[ast.AST | None, float] = {
        was: now.value
        for name, data in edits.files.items()
        for was, now in zip(ast.walk(old[name].tree), ast.walk(PythonSource(data).tree), strict=True)
        if isinstance(was, ast.Constant) and isinstance(now, ast.Constant) and isinstance(now.value, int | float)
        if was.value != now.value
    }
    for test in (test for results in runs for test in results.tests):
        for check in test.checks:
            nodes = {part: old[n.file].number_at(n) for part, n in check.numbers.items() if n.file in old}
            if new := {part: float(values[node]) for part, node in nodes.items() if node in values}:
                yield approvals.grant_for_numbers(test.id, check, new)
