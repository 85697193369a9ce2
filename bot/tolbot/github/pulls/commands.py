"""Finds the command in a comment. Quotes, code and anything not at the start of a line are only text."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tolbot.model.causes import Cause

APPROVE = "/approve-tolerances"
RETEST = "/retest-accuracy"
HELP = "/help-accuracy"
USAGE = {APPROVE: f"{APPROVE} DIGEST [ID...] [reason: TEXT]", RETEST: f"{RETEST} [TARGET]", HELP: HELP}
# In place of an ID, these name all the findings of a kind that one change brings by the hundred.
GROUPS = ("loosened", "missing", "machine")
MAX_REASON = 500
_FILTER = re.compile(r"(cause|target|test):(\S+)")
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|pre|code|q|samp|kbd|tt)[\s>]", re.IGNORECASE)


@dataclass(frozen=True)
class Retest:
    target: str | None = None


@dataclass(frozen=True)
class Approve:
    digest: str
    ids: tuple[str, ...] = ()
    reason: str | None = None
    # Such as ("target", "a100").
    filters: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Help:
    pass


@dataclass(frozen=True)
class Mistake:
    """A malformed attempt at the command `intended`.

    `problem` is the bot's own text. `word` is the commenter's, and has to be escaped.
    """

    intended: str
    problem: str
    word: str | None = None


Command = Retest | Approve | Help | Mistake


def parse_command(body: str) -> Command | None:
    """Returns the command in a comment, a `Mistake` if it is malformed, or None if there is none."""
    found = [command for line in _unquoted_lines(body) if (command := _parse_line(line))]
    if len(set(found)) > 1:
        return Mistake(RETEST if isinstance(found[0], Retest) else APPROVE, "Give one command in each comment")
    return found[0] if found else None


def command_in_backticks(body: str) -> Mistake | None:
    """Returns a `Mistake` for a comment that is nothing but a command in backticks, as copied from the bot's own."""
    found = re.fullmatch(r"`+\s*(/[a-z-]+)\b[^`\n]*\s*`+", body.strip()) if len(body) < 2000 else None
    if found and found[1] in USAGE:
        return Mistake(found[1], "A command in backticks is only text. Post it again without them")
    return None


def _unquoted_lines(body: str) -> Iterator[str]:
    """Yields the lines of top-level paragraphs that start with plain text, outside any quoting HTML tag."""
    quote_depth = 0
    blocks = MarkdownIt("commonmark").parse(body) if "/" in body else []
    for opening, block in zip([None, *blocks], blocks, strict=False):
        if block.type == "html_block":
            quote_depth = _quote_depth_after(quote_depth, block)
        is_top_level = opening is not None and opening.type == "paragraph_open" and opening.level == 0
        for is_break, group in groupby(block.children or (), lambda part: part.type in ("softbreak", "hardbreak")):
            parts = list(group)
            if is_top_level and not is_break and not quote_depth and parts[0].type == "text":
                yield "".join(f"`{p.content}`" if p.type == "code_inline" else p.content or p.markup for p in parts)
            for part in parts:
                quote_depth = _quote_depth_after(quote_depth, part) if part.type == "html_inline" else quote_depth


def _quote_depth_after(depth: int, html: Token) -> int:
    """Returns how many quoting tags, such as `<blockquote>` and `<code>`, are open after this piece of HTML."""
    for closing in _QUOTING_TAG.findall(html.content):
        depth = max(depth - 1, 0) if closing else depth + 1
    return depth


def _parse_line(line: str) -> Command | None:
    if not line.startswith("/"):
        return None
    name, *rest = line.split(maxsplit=1)
    arguments = "".join(rest)
    if name == APPROVE:
        return _parse_approve(arguments)
    if name == HELP:
        return Help()
    if name == RETEST:
        words = arguments.replace("`", " ").split()
        return Mistake(RETEST, "Name one target at most, not also", words[1]) if words[1:] else Retest(*words)
    # The cut-off leaves other bots' /approve and /retest alone.
    close = difflib.get_close_matches(name[:40].lower(), USAGE, n=1, cutoff=0.8)
    return Mistake(close[0], "There is no command", name) if close else None


def _parse_approve(arguments: str) -> Command:
    head, *tail = re.split(r"(?i)\breason:", arguments, maxsplit=1)
    reason = "".join(tail).strip()
    spaced = head.replace("`", " ").split()
    filters = [(found[1], found[2].rstrip(",")) for word in spaced if (found := _FILTER.fullmatch(word))]
    words = " ".join(word for word in spaced if not _FILTER.fullmatch(word)).replace(",", " ").split()
    if not words:
        return Mistake(APPROVE, "The digest is missing. It is at the end of the accuracy comment")
    if not re.fullmatch(r"[0-9a-f]{12}", words[0]):
        return Mistake(APPROVE, "The digest, 12 characters from the accuracy comment, comes first, not", words[0])
    for word in words[1:]:
        if word not in GROUPS and not re.fullmatch(r"[0-9a-f]{10}", word):
            return Mistake(APPROVE, "Expected a finding's ID, a filter such as `cause:drift`, or `reason:`, not", word)
    for kind, value in filters:
        if kind == "cause" and value not in list(Cause):
            return Mistake(APPROVE, f"The causes are {', '.join(Cause)}, and not", value)
    if len(reason) > MAX_REASON:
        return Mistake(APPROVE, f"Keep the reason under {MAX_REASON} characters")
    return Approve(words[0], tuple(dict.fromkeys(words[1:])), reason or None, tuple(filters))
