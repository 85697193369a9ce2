"""Chooses the checks to replay on the base's code: those that fail, are loosened or drift."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tolbot.judge.pipeline import findings_by_check
from tolbot.model.checks import CheckKey
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME
from tolbot.model.tolerances_file import load_tolerances
from tolbot.run.against.base_code import BaseCode
from tolbot.run.against.git import Revision
from tolbot.run.against.investigation import BaseInvestigation


class Plan:
    """The comparisons that a run with `--against` makes."""

    def __init__(self, results: Results, base: Sequence[Results], root: Path, settings: Settings) -> None:
        self._results, self._settings = results, settings
        self._base = [run for run in base if run.run.target == results.run.target]
        self._tolerances = load_tolerances(root / FILE_NAME)
        self.code: BaseCode

    def checks(self) -> dict[str, set[CheckKey]]:
        """Returns the checks to compare, by test. Diagnosis may add to them, since it runs on past a failure."""
        wanted: dict[str, set[CheckKey]] = defaultdict(set)
        for item in findings_by_check(self._results, self._tolerances, self._base, self._settings):
            if item.check:
                wanted[item.test.test.id].add(item.check.check.key)
        return wanted

    def investigations(self) -> list[BaseInvestigation]:
        wanted = self.checks()
        return [
            BaseInvestigation(test, wanted[test.id], self.code) for test in self._results.tests if test.id in wanted
        ]


def plan(
    results: Results, base: Sequence[Results], revision: Revision, root: Path, settings: Settings, scratch: Path
) -> Plan | None:
    """Returns the plan, or None if there is nothing to compare. `root` is pytest's root folder."""
    found = Plan(results, base, root, settings)
    if not found.checks():
        return None
    files = {NodeId(test.id).file for test in results.tests}
    found.code = BaseCode(revision, root, files, settings.helpers, scratch)
    return found
