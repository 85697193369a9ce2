"""A Python file that is parsed but never run, and in which one number can be replaced by another."""

import ast
import math
import re
import tokenize
import warnings
from collections.abc import Mapping

from tolbot.model.spans import SourceSpan

MAX_BYTES = 2 << 20
_NUMBER = re.compile(r"(?:(?:0|[1-9][0-9]{0,20})(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e[+-]?[0-9]{1,3})?")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_FOLDER = re.compile(r"(?!\.)[^\\:]+")


class UnreadableError(Exception):
    """A file cannot be parsed or safely edited. The text completes a sentence that starts with the file's name."""


def is_project_python(path: str) -> bool:
    """Returns whether this is a Python file below the root, outside `site-packages` and hidden folders like `.venv`."""
    parts = path.split("/")
    plain = path.isprintable() and all(map(_FOLDER.fullmatch, parts))
    return plain and path.endswith(".py") and "site-packages" not in parts


def is_number(text: str) -> bool:
    """Returns whether the text is a plain, finite, unsigned decimal literal."""
    return _NUMBER.fullmatch(text) is not None and math.isfinite(float(text))


class PythonSource:
    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise UnreadableError(f"is larger than {MAX_BYTES >> 20} MiB")
        try:
            self._encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
            text = data.decode(self._encoding)
            if text.encode(self._encoding) != data:
                raise UnreadableError(f"would not keep its bytes in the encoding {self._encoding}")
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as error:
            raise UnreadableError(f"cannot be read as Python: {str(error)[:200]}") from None
        self._lines = [line.encode() for line in _LINE.findall(text)]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._numbers = {
            ((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)): node
            for node in self.parents
            if isinstance(node, ast.Constant) and type(node.value) in (int, float)
        }

    def number_at(self, span: SourceSpan) -> ast.Constant | None:
        """Returns the numeric literal that has exactly this position and spelling, or None."""
        node = self._numbers.get((span.start, span.end))
        spelt = node and self._lines[span.line - 1][span.start[1] : span.end[1]]
        return node if spelt == span.text.encode(errors="replace") else None

    def with_numbers(self, new: Mapping[SourceSpan, str]) -> bytes:
        """Returns the file's bytes with these literals replaced.

        Each span must be one that `number_at` finds. The result is parsed again, to prove that nothing else changed.
        """
        lines = list(self._lines)
        for span in sorted(new, key=lambda span: span.start, reverse=True):
            line = lines[span.line - 1]
            lines[span.line - 1] = line[: span.start[1]] + new[span].encode() + line[span.end[1] :]
        data = b"".join(lines).decode().encode(self._encoding)
        values = {self.number_at(span): float(text) for span, text in new.items()}
        if _outline(PythonSource(data).tree, {}) != _outline(self.tree, values):
            raise UnreadableError("would change in more than its numbers")
        return data


def _outline(tree: ast.AST, values: Mapping[ast.Constant | None, float]) -> list[object]:
    """Flattens a tree for comparison, with `values` in place of those constants' own."""
    return [
        values.get(node, node.value) if isinstance(node, ast.Constant) else (type(node), getattr(node, "id", None))
        for node in ast.walk(tree)
    ]
