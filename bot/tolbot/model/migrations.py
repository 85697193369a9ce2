"""Brings results of earlier releases up to date as they are read."""

import re

from tolbot.model.checks import Check
from tolbot.model.results import Results
from tolbot.model.spans import SourceSpan

_OLD_BOUND = re.compile(r"[^`]*`(?P<text>.*)` at (?P<file>.*):(?P<line>\d{1,9})", re.DOTALL)
_OLD_EDIT_ADVICE = "No entry reaches a bound written by hand."


def migrate(results: Results) -> None:
    """Updates the results in place."""
    for test in results.tests:
        for check in test.checks:
            if check.bound and not check.limit:
                _place_bound(check, check.bound)


def _place_bound(check: Check, words: str) -> None:
    """Sets `check.limit` for a bound from an earlier release, which gave its place only in words, without columns."""
    found = _OLD_BOUND.fullmatch(words)
    file, line, text = (found["file"], int(found["line"]), found["text"]) if found else (check.file, check.line, words)
    check.limit = SourceSpan(file, (line, 0), (line, 0), text)


def strip_edit_advice(advice: str) -> str:
    """Removes an earlier runner's advice to edit a bound, since only the policy may give that advice now."""
    return advice.partition(_OLD_EDIT_ADVICE)[0].strip()
