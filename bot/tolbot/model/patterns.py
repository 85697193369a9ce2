r"""Scope patterns. `*` is the only wildcard, and `\*` is a star.

In a check's name, a star between spaces is multiplication, as in `assert_close(a * b, c)`.
"""

import re
from functools import lru_cache

_WILDCARD = re.compile(r"(?<!\\)\*")
_OPERATOR_OR_STAR = re.compile(r" \*\*? |\*")


def escape(text: str) -> str:
    """Returns the pattern that matches this test id and no other."""
    return text.replace("*", r"\*")


def escape_check(name: str) -> str:
    """Returns the pattern that matches this check's name and no other."""
    return _OPERATOR_OR_STAR.sub(lambda found: r"\*" if found[0] == "*" else found[0], name)


@lru_cache(maxsize=1 << 17)
def check_pattern(text: str) -> str:
    """Converts an entry's `check` to an ordinary pattern, by escaping its multiplication and power signs."""
    return _OPERATOR_OR_STAR.sub(lambda found: found[0] if found[0] == "*" else escape(found[0]), text)


@lru_cache(maxsize=1 << 17)
def pieces(pattern: str) -> tuple[str, ...]:
    """Returns the literal text before, between and after the wildcards."""
    return tuple(piece.replace(r"\*", "*") for piece in _WILDCARD.split(pattern))


def is_pattern(pattern: str) -> bool:
    """Returns whether it has a wildcard."""
    return len(pieces(pattern)) > 1


def matches(pattern: str, text: str) -> bool:
    """Returns whether the pattern matches all of `text`. It scans once from the left, so it never backtracks."""
    parts = pieces(pattern)
    if len(parts) == 1:
        return parts[0] == text
    position, end = len(parts[0]), len(text) - len(parts[-1])
    if position > end or not text.startswith(parts[0]) or not text.endswith(parts[-1]):
        return False
    for part in parts[1:-1]:
        position = text.find(part, position, end)
        if position < 0:
            return False
        position += len(part)
    return True
