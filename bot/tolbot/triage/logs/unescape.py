"""Restores a message's line breaks where a string literal escaped them, or a report ran the lines together."""

import re

from tolbot.model.text import without_colour

_ESCAPE = re.compile(r"""\\{1,8}+(?:\n *)?([nrt'"]|u00b1|xb1|u001[bB]|x1b)""")
_MEANINGS = {"n": "\n", "r": "", "t": " ", "'": "'", '"': '"', "u00b1": "±", "xb1": "±"}
_MARK = re.compile(r"\nE(?: {3,}| *$)", re.MULTILINE)
_RUNNER = r"(?=FAILED |FAIL: |\[ RUN  |\[  FAILED  \]|[_=]{3,200}+ |\w{3,4} {1,3}(?:train|eval) )"
_RUNNER_LINE, _RUNNER_FIRST = re.compile(rf"""(?:\\n|["']){_RUNNER}"""), re.compile(rf"""["']{_RUNNER}""")
_LITERAL = re.compile(r"""^(?:b?["']|\[?\{["']|\[["']| {1,16}"\w{1,40}": ).*""", re.MULTILINE)
_SECOND_OPERAND = re.compile(r" (y: array\(|DESIRED: )")
_TRUNCATED_NUMBER = re.compile(r"(?<=[ =])[\d.e+-]{1,40}(?:\.\.\.|…)(?=['\"]|\s*$)", re.MULTILINE)


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda found: _MEANINGS.get(found[1], "\x1b"), text)
    return without_colour(text)


def unquoted_logs(text: str) -> str:
    """Unescapes JSON and literals that hold a runner's output. Elsewhere `\\n` may be part of a path or a test name."""
    return _LITERAL.sub(_unfolded, text) if "\\" in text else text


def _unfolded(literal: re.Match[str]) -> str:
    """Returns the line unescaped if it holds a test runner's output, and else unchanged."""
    line = literal[0]
    return _unescaped(_RUNNER_FIRST.sub("\n", line)) if "\\n" in line and _RUNNER_LINE.search(line) else line


def unquoted_messages(text: str) -> str:
    """Unescapes a message, and drops a number that ends in an ellipsis, since `1.5...` may have been `1.5e-07`."""
    if "\\" in text:
        text = _MARK.sub("\n", _unescaped(text))
    if "..." in text or "…" in text:
        text = _TRUNCATED_NUMBER.sub("…", text)
    return _SECOND_OPERAND.sub(r"\n\1", text) if "y: array(" in text or "DESIRED: " in text else text
