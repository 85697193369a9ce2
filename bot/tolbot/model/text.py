"""Escapes users' text, so that a terminal or a CI log shows it and doesn't act on it."""

import linecache
import re

# Control characters, the no-break space, line separators, direction overrides and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\xa0\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}+[A-Za-z]")
_WORKFLOW_COMMAND = re.compile(r"^(\s*):(?=:)")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def printable(text: str) -> str:
    """Returns the text as one line, with each control character spelled out as in Python."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def terminal(line: str) -> str:
    """Returns one line that moves no cursor and that GitHub Actions doesn't read as a workflow command."""
    return _WORKFLOW_COMMAND.sub(r"\1:\\", printable(line)).replace("##[", "##\\[")


def source_line(path: str, line: int) -> str | None:
    """Returns one line of a source file, stripped and shortened for a report. None if it can't be read."""
    return printable(linecache.getline(path, line).strip()[:200]) or None
