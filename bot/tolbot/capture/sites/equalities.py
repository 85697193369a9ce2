"""Finds each `==` in an assertion that may compare tokens, indices or codes."""

import ast
from collections.abc import Iterable, Iterator

from tolbot.capture.sites.syntax import callee, ordered_sides, walk

# The functions and methods that mean `==`, other than `torch.equal`, which has a hook of its own.
_FUNCTIONS = {"eq", "array_equal"}
# Calls and attributes that give something else: a size, a count, a type or a tolerance.
_OTHER_CALLS = {"len", "size", "numel", "dim", "stride", "sum", "count", "type", "str", "set", "approx", "float"}
_OTHER_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "layout", "call_count", "returncode", "status_code"}


def asserted_equalities(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yields the candidates in the `assert`s and `assertTrue`s among the nodes. Values decide when one fails."""
    for node in nodes:
        if isinstance(node, ast.Assert):
            yield from _equalities_in(node.test)
        elif isinstance(node, ast.Call) and node.args and callee(node) == "assertTrue":
            yield from _equalities_in(node.args[0])


def _equalities_in(claim: ast.expr) -> Iterator[ast.expr]:
    for node in walk(claim):
        match node:
            case ast.Compare(left, [ast.Eq()], [right]) if not ordered_sides(node):
                if may_be_chosen(left) and may_be_chosen(right):
                    yield node
            case ast.Call() if is_an_equality(node):
                yield node


def is_an_equality(node: ast.AST | None) -> bool:
    """Returns whether it is a call such as `numpy.array_equal(a, b)` or `a.eq(b)`."""
    return isinstance(node, ast.Call) and callee(node) in _FUNCTIONS and not node.keywords


def may_be_chosen(operand: ast.expr) -> bool:
    """Returns False where the source shows that the operand holds no tokens, indices or codes."""
    match operand:
        case ast.Constant(value):
            return type(value) is int
        case ast.Attribute(attr=name):
            return name not in _OTHER_ATTRIBUTES
        case ast.Subscript(value):
            return may_be_chosen(value)
        case ast.Call(ast.Attribute(value, "item")):
            return may_be_chosen(value)
        case ast.Call(ast.Name("list" | "tuple" | "int"), [value]):
            return may_be_chosen(value)
    return callee(operand) not in _OTHER_CALLS and not isinstance(operand, ast.JoinedStr | ast.Dict | ast.Set)
