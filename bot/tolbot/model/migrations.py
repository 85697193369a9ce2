"""Brings results of earlier releases up to date as they are read."""

import re

from tolbot.model.checks import Check
from tolbot.model.results import Results
from tolbot.model.spans import SourceSpan

_BOUND = re.compile(r"[^`]*`(?P<text>.*)` at (?P<file>.*):(?P<line>\d{1,9})", re.DOTALL)
_EDIT = "No entry reaches a bound written by hand."


def migrate(results: Results) -> None:
    for test in results.tests:
        for check in test.checks:
            if check.bound and not check.limit:
                _place_bound(check, check.bound)


def _place_bound(check: Check, words: str) -> None:
    """Such a bound gave its place only in words, without columns."""
    found = _BOUND.fullmatch(words)
    file, line, text = (found["file"], int(found["line"]), found["text"]) if found else (check.file, check.line, words)
    check.limit = SourceSpan(file, (line, 0), (line, 0), text)


def without_edit(advice: str) -> str:
    """Such a runner advised the edit of a bound itself, which is the policy's to do."""
    return advice.partition(_EDIT)[0].strip()
