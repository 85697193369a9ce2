"""Chooses the checks to replay on the base's code: those that fail, are loosened or drift."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tolbot.judge.pipeline import findings_by_check
from tolbot.model.against import BaseComparison
from tolbot.model.checks import Check
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME
from tolbot.model.tolerances_file import load_tolerances
from tolbot.run.against.base_code import BaseCode, NotComparableError
from tolbot.run.against.git import Revision
from tolbot.run.against.investigation import BaseInvestigation
from tolbot.run.against.wording import not_compared


class Plan:
    """The comparisons that a run with `--against` makes. `root` is pytest's root folder."""

    def __init__(
        self,
        results: Results,
        base: Sequence[Results],
        revision: Revision,
        root: Path,
        settings: Settings,
        scratch: Path,
    ) -> None:
        self._results, self._revision, self._root, self._settings = results, revision, root, settings
        self._base, self._scratch = [run for run in base if run.run.target == results.run.target], scratch

    def checks(self) -> dict[str, list[Check]]:
        """Returns the checks to compare, by test. Diagnosis may add to them, since it runs on past a failure."""
        tolerances, wanted = load_tolerances(self._root / FILE_NAME), defaultdict[str, list[Check]](list)
        for item in findings_by_check(self._results, tolerances, self._base, self._settings):
            if item.check and not item.check.check.scores and item.check.check not in wanted[item.test.test.id]:
                wanted[item.test.test.id].append(item.check.check)
        return wanted

    @cached_property
    def code(self) -> BaseCode | str:
        """Returns the base's code, or a clause that says why it can't be run."""
        files = {NodeId(test.id).file for test in self._results.tests}
        try:
            return BaseCode(self._revision, self._root, files, self._settings.helpers, self._scratch)
        except NotComparableError as error:
            return str(error)
        except (OSError, RecursionError) as error:
            return f"its files could not be read ({error})"

    def investigations(self) -> list[BaseInvestigation]:
        """Returns a comparison for each test. If there can be none, it notes the reason on each check instead."""
        wanted, commit = self.checks(), self._revision.commit
        if isinstance(self.code, BaseCode):
            return [BaseInvestigation(t, wanted[t.id], self.code) for t in self._results.tests if t.id in wanted]
        for check in (check for checks in wanted.values() for check in checks):
            check.against = BaseComparison(commit=commit, same_math=None, explanation=not_compared(commit, self.code))
        return []
