"""The sentences that failure messages are made of, written as their libraries format them.

In a template, `{name}` is a number, `{name:word}` a word and `{name:text}` a short run of anything; `_` is not kept.
`label` and `gap` are shorter runs within a line, `index` is an element's, `sign` is `<` or its like in signs or words,
and `operand` is a number, a scalar's repr or a sum in brackets.
A space stands for any white space. A hard wrap may fall anywhere, also inside a word or a number.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from string import Formatter
from typing import Any, Literal

from tolbot.model.causes import Cause

Fields = dict[str, Any]
Role = Literal["opens", "part", "adds", "explains"]
_WRAP = r"(?:\n *+)?"
# At the end of a phrase nothing else shows that a number goes on, so its rest must end a line or an argument.
_LAST_WRAP = r"(?:\n *+(?=[\d.e+-]{1,30}(?: *$|[,)]| \()))?"
_PRINTED = re.compile(r"(?<![\w.])-?(?:\d{1,40}\.?\d{0,40}(?:e[+-]?\d{1,3})?|nan|inf)\b")


def _number(wrap: str) -> str:
    """Returns a regular expression for a number, with `wrap` allowed between its characters."""
    digits = rf"(?:{wrap}\d){{0,60}}+"
    words = "|".join(wrap.join(word) for word in ("nan", "inf"))
    exponent = rf"(?:{wrap}[eE](?:{wrap}[+-])?(?:{wrap}\d){{1,3}}+)?"
    return rf"(?:[+-]{_WRAP})?(?:(?i:{words})|\d{digits}(?:{wrap}\.(?:{wrap}\d){{1,60}}+|{wrap}\.)?{exponent})"


def _bracketed(depth: int) -> str:
    """Returns a regular expression for text in parentheses, with up to `depth` more levels inside."""
    inner = f"|{_bracketed(depth - 1)}" if depth else ""
    return rf"\((?:[^()]{{1,200}}+{inner}){{1,8}}+\)"


def _field(kind: str | None, last: bool) -> str:
    """Returns a regular expression for a template's field of this kind. `last` means that it ends the phrase."""
    if kind in ("label", "gap"):
        return rf"(?:[^\n]|\n(?! *+(?:\+|assert|\n))){{0,{80 if kind == 'label' else 24}}}?"
    if kind == "index":
        return r"[index\d\s(),\[\]]{0,200}?"
    if kind == "sign":
        return rf"[<>]{_WRAP}=?|(?:{_literal('less than')}|{_literal('greater than')})(?:{_literal(' or equal to')})?"
    if kind == "operand":
        return rf"(?<![\w.])(?:(?:[a-zAT][\w.\n]{{1,20}}+)?{_bracketed(4)}|{_number(_LAST_WRAP if last else _WRAP)})"
    if kind == "text":
        return r"[^\n]{0,400}" if last else r"(?s:.{0,400}?)"
    return r"[\w.\n]{1,30}+" if kind == "word" else _number(_LAST_WRAP if last else _WRAP)


def _literal(text: str) -> str:
    """Returns a regular expression for literal text that may be wrapped anywhere."""
    return r"\s*+".join(_WRAP.join(map(re.escape, word)) for word in text.split(" "))


class Phrase:
    """One sentence of a failure message, compiled from a template.

    By its `role`, a phrase `opens` a message, is a `part` that can also open one whose start was lost, or only `adds`
    to one. One that `explains` joins the message just above it, or else opens one.

    `derive` turns the matched fields into a message's, and may reject a match with None. `constants` are fields that
    every match gets.
    """

    def __init__(
        self,
        template: str,
        role: Role = "part",
        derive: Callable[[Fields], Fields | None] | None = None,
        **constants: Any,
    ) -> None:
        self.role, self._derive, self._constants = role, derive, constants
        self._parts = list(Formatter().parse(template))
        self._numbers = {name for _, name, kind, _ in self._parts if name and name != "_" and not kind}
        self.literals = sorted((_without_whitespace(text) for text, *_ in self._parts), key=len, reverse=True)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiles the template. Each `text` field is in an atomic group, so they cannot backtrack into each other."""
        pattern, in_atomic_group = "", False
        for index, (text, name, kind, _) in enumerate(self._parts):
            pattern += (_WRAP if index else "") + _literal(text)
            if kind == "text":
                pattern, in_atomic_group = pattern + (")(?>" if in_atomic_group else "(?>"), True
            if name:
                body = _field(kind, last=index == len(self._parts) - 1)
                pattern += _WRAP + (f"(?:{body})" if name == "_" else f"(?P<{name}>{body})")
        return re.compile(pattern + ")" * in_atomic_group, re.MULTILINE)

    def find(self, text: str) -> Iterator[tuple[int, int, Fields]]:
        """Yields the start, end and fields of each occurrence."""
        for found in self._pattern.finditer(text):
            fields: Fields = {name: re.sub(r"\n *", "", value) for name, value in found.groupdict().items()}
            fields |= {name: _as_number(fields[name]) for name in self._numbers}
            if (derived := self._derive(fields) if self._derive else fields) is not None:
                yield found.start(), found.end(), self._constants | derived


def possible_phrases(phrases: Iterable[Phrase], text: str) -> list[Phrase]:
    """Returns the phrases whose words are all in the text, wherever it is wrapped. The others need no search."""
    holds = _without_whitespace(text).__contains__
    return [phrase for phrase in phrases if holds(phrase.literals[0]) and all(map(holds, phrase.literals))]


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def refusal(template: str, cause: Cause, why: str, role: Role = "opens") -> Phrase:
    """Returns a phrase whose wording rules out any tolerance. `why` may quote the template's fields."""
    return Phrase(template, role, lambda fields: {"cause": cause, "why": why.format(**fields)})


def _as_number(text: str) -> float:
    """Parses a number, as an int if it was printed as one, which tells integer operands from floating-point ones."""
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def numbers_in(text: str) -> list[float]:
    return [_as_number(number) for number in _PRINTED.findall(text)]


def from_value_pair(fields: Fields) -> Fields:
    """Replaces one `actual` and one `expected` value with `max_abs` and `value`, unless those were stated."""
    rest = dict(fields)
    actual, expected = rest.pop("actual"), rest.pop("expected")
    return {"max_abs": abs(actual - expected), "value": abs(expected), **rest}


def power_of_ten(exponent: float, factor: float) -> float:
    """Returns `factor * 10**exponent` as the decimal literal would give it, or NaN for a non-finite exponent."""
    return float(f"{factor}e{int(exponent)}") if math.isfinite(exponent) else math.nan
