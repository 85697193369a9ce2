"""Finds where a number that an operator was given is written in the source."""

import ast
import linecache
from contextlib import suppress

from tolbot.shadow.tape.ops import Line


def written_at(number: float, use: Line) -> Line:
    """Returns the one line of the file that has this number as a literal, as a default or a constant does.

    Returns the line of its use if there are several such lines, or none.
    """
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(use[0]))))
        lines = {node.lineno for node in nodes if isinstance(node, ast.Constant) and node.value == abs(number)}
        if len(lines) == 1:
            return use[0], lines.pop()
    return use
