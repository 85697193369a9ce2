"""A strict JSON reader that remembers the line of every object and key, for errors that name the place."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from tolbot.model.errors import InputError

MAX_DEPTH = 16
JsonPath = tuple[str | int, ...]
_TOKEN = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|[{}\[\],\n]|[^\s"{}\[\],:]+')
_NUMBER = re.compile(r"-?(?:\d[\d.eE+-]*|Infinity)|NaN")
_SURROGATE = re.compile("[\ud800-\udfff]")


class LocatedJson:
    """A parsed JSON document, in `value`, that can give the line of any part of it."""

    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self._lines: dict[JsonPath, int] = {}
        self._locate(text)
        try:
            self.value: Any = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source}:{error.lineno}:{error.colno}: is not valid JSON: {error.msg.removesuffix(' at')}. "
                "JSON needs double quotes, and allows no comments or trailing commas."
            ) from None

    def line(self, path: Iterable[str | int]) -> int:
        """Returns the line of the key or container at `path`, or else that of its nearest ancestor."""
        steps = tuple(path)
        while steps and steps not in self._lines:
            steps = steps[:-1]
        return self._lines.get(steps, 1)

    def error(self, path: Iterable[str | int], problem: str) -> InputError:
        """Returns an error that names the file, the line and `path` before the problem."""
        steps = tuple(path)
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in steps).lstrip(".")
        return InputError(f"{self.source}:{self.line(steps)}{f' ({name})' if name else ''}: {problem}")

    def _locate(self, text: str) -> None:
        """Records the lines, and refuses what `json` accepts: repeated keys, non-finite numbers and deep nesting."""
        path: list[str | int] = []
        line, wants_key = 1, False
        for match in _TOKEN.finditer(text):
            token = match[0]
            if token == "\n":
                line += 1
            elif token in ("{", "["):
                if len(path) == MAX_DEPTH:
                    raise InputError(f"{self.source}:{line}: is nested deeper than {MAX_DEPTH} levels. Flatten it.")
                self._lines.setdefault(tuple(path), line)
                wants_key = token == "{"
                path.append("" if wants_key else 0)
            elif not path:
                continue
            elif token in ("}", "]"):
                path.pop()
                wants_key = False
            elif token == ",":
                wants_key = isinstance(path[-1], str)
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
            elif token[0] == '"':
                try:
                    string = json.loads(token) if "\\" in token else token[1:-1]
                except json.JSONDecodeError:
                    return
                if _SURROGATE.search(string):
                    raise self.error(path, "has half of a surrogate pair. Type the character itself.")
                if wants_key:
                    path[-1], wants_key = string, False
                    self._note_key(tuple(path), line)
            elif _NUMBER.fullmatch(token) and not _is_finite(token):
                raise self.error(path, f"{token[:20]} is not a finite number. Give a finite one.")

    def _note_key(self, path: JsonPath, line: int) -> None:
        first, self._lines[path] = self._lines.get(path), line
        if first is not None:
            raise self.error(path, f"repeats the key on line {first}. Keep one of them.")


def _is_finite(token: str) -> bool:
    try:
        return len(token) < 400 and math.isfinite(float(token))
    except ValueError:
        return True  # Not a number at all: `json` names that error.
