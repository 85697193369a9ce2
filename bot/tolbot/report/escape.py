"""Escapes users' text, so that Markdown and terminals show it and don't act on it."""

import re

from tolbot.model.text import printable, terminal

__all__ = ["code", "code_block", "markdown", "printable", "shorten", "terminal"]

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!#]|^[-+=/]")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
# GitHub finds mentions, issue numbers and links after rendering, where a backslash no longer protects them.
_LINKED = re.compile(r"@|#(?=\d)|:(?=//)|\bwww(?=\.)|\bGH-(?=\d)", re.IGNORECASE)


def shorten(text: str, limit: int) -> str:
    """Shortens text to `limit` characters by removing its middle, since both ends of a name tell it from others."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def markdown(text: str) -> str:
    """Escapes prose for one line, so that it formats nothing, links to nothing and mentions nobody."""
    unlinked = _LINKED.sub("\\g<0>\u200b", printable(text).strip())
    return _LIST_NUMBER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", unlinked))


def code(text: str) -> str:
    """Returns a Markdown code span that the text cannot close from inside."""
    text = printable(text) or " "
    fence = _fence(text, 1)
    padding = " " if text.strip(" ") and (text[0] in "` " or text[-1] in "` ") else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def code_block(text: str, language: str = "") -> str:
    """Returns a fenced code block that the text cannot close from inside."""
    fence = _fence(text, 3)
    return "\n".join([f"{fence}{language}", *map(printable, text.splitlines()), fence])


def _fence(text: str, least: int) -> str:
    """Returns at least `least` backticks, and more than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
