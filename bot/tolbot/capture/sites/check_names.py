"""Builds a check's name from the callee and its operands, without tolerances or messages.

These names are stored in users' files, so they must not change.
"""

import ast
import re
from copy import deepcopy
from functools import lru_cache
from types import CodeType

from tolbot.capture.sites.syntax import callee, enclosing_function, nodes_in, position_of

MAX_OPERAND = 120
# A helper may take a whole configuration. Operands after the second are named only while they fit in this.
MAX_OPERANDS = 60
_NOT_AN_OPERAND = re.compile(
    r"(^|_)([ar]?tols?|tolerances?|eps|epsilon|prec\d*|precision|decimals?|places|delta|threshold|multiplier"
    r"|msg|message|equal_nan|verbose)(_|$)|^(check|exact)_",
    re.IGNORECASE,
)
_COMPARES = re.compile(r"assert|close", re.IGNORECASE)
_LABEL = re.compile(r"(.*_)?(name|label|prefix|tag|key|title|desc|description|what|msg)")
_MODULES = re.compile(r"(torch|th|np|numpy|ma|math)$")


@lru_cache(maxsize=4096)
def call_name(call: ast.Call, called: CodeType | None) -> str:
    """Returns the name for one call. `called` is the helper that it entered, or None if it calls the comparator."""
    called_as = ast.unparse(call.func)
    # torch's or numpy's `isclose` may be asserted of the same operands, and must keep its name.
    name = called_as if called_as == "math.isclose" else callee(call) or called_as
    keywords = [k for k in call.keywords if k.arg and not _NOT_AN_OPERAND.search(k.arg)]
    if called is None:
        operands = [*receiver(call), *call.args, *(keyword.value for keyword in keywords)]
        return f"{name}({', '.join(map(text_of, operands[: 2 + (_takes_a_test_case(call) or _takes_a_label(call))]))})"
    parameters = parameters_filled(call, called) + [""] * len(call.args)
    positional = [
        argument
        for argument, parameter in zip(call.args, parameters, strict=False)
        if not _NOT_AN_OPERAND.search(parameter or getattr(argument, "id", ""))
    ]
    named = [keyword.value for keyword in keywords if not isinstance(keyword.value, ast.Constant)]
    texts = [text_of(operand) for operand in (*positional, *named)]
    fit = sum(index < 2 or len(", ".join(texts[: index + 1])) <= MAX_OPERANDS for index in range(len(texts)))
    return f"{name}({', '.join(texts if fit == len(texts) else [*texts[:fit], '...'])})"


def place_of(function: CodeType, node: ast.AST | None, called: CodeType | None) -> str:
    """Returns the function's name, followed by the node's ordinal among identical ones unless it is the first."""

    def text(other: ast.AST) -> object:
        return call_name(other, called) if isinstance(other, ast.Call) else type(other)

    name = function.co_qualname.rpartition("<locals>.")[2]
    if not isinstance(node, ast.expr):
        return name
    others = (other for other in nodes_in(enclosing_function(node)) if isinstance(other, ast.expr))
    before = sum(position_of(other) < position_of(node) and text(other) == text(node) for other in others)
    return f"{name} ({before + 1})" if before else name


def is_method(code: CodeType) -> bool:
    return code.co_qualname.split(".")[-2:-1] not in ([], ["<locals>"])


def parameters_filled(call: ast.Call, called: CodeType) -> list[str]:
    """Returns the parameters that the call's positional arguments go to, in order.

    For a plain function, that includes one named `self`.
    """
    bound = is_method(called) or ast.unparse(call.func).startswith(("self.", "cls."))
    return [name for name in called.co_varnames[: called.co_argcount] if not (bound and name in ("self", "cls"))]


def as_call(node: ast.AST | None, metric: ast.expr | None, comparator: str | None = None) -> ast.AST | None:
    """Rewrites an operator as a call: `approx(x, y)`, `eq(x, y)`, or for an inequality on `metric`, `bound(metric)`."""
    if node and metric:
        return ast.copy_location(ast.Call(ast.Name("bound"), [metric], []), node)
    if not isinstance(node, ast.Compare):
        return node
    if comparator == "eq":
        return ast.copy_location(ast.Call(ast.Name("eq"), [node.left, node.comparators[0]], []), node)
    operands = sorted((node.left, node.comparators[0]), key=lambda side: callee(side) == "approx")
    plain = [_ApproxUnwrapper().visit(deepcopy(operand)) for operand in operands]
    return ast.copy_location(ast.Call(ast.Name("approx"), plain, []), node)


class _ApproxUnwrapper(ast.NodeTransformer):
    """Replaces each `approx(y, ...)` with `y`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if callee(node) == "approx" and node.args else self.generic_visit(node)


def operands_of(call: ast.Call, *, labelled: bool = False) -> list[ast.expr]:
    """Returns a call's first two operands. It skips a leading test case, and with `labelled` a label."""
    operands = [*receiver(call), *call.args, *(keyword.value for keyword in call.keywords)]
    return operands[_takes_a_test_case(call) or (labelled and _takes_a_label(call)) :][:2]


def operand_texts(call: ast.Call, *, labelled: bool = False) -> tuple[str, str] | None:
    operands = operands_of(call, labelled=labelled)
    return (text_of(operands[0]), text_of(operands[1])) if len(operands) > 1 else None


def is_one_of_several(call: ast.Call) -> bool:
    """Returns whether the helper that makes this call compares other operands too, so that its name is not enough."""
    return len({operand_texts(call), *_compared_in(enclosing_function(call))} - {None}) > 1


@lru_cache(maxsize=1024)
def _compared_in(function: ast.AST) -> set[tuple[str, str] | None]:
    return {operand_texts(call) for call in nodes_in(function, ast.Call) if _COMPARES.search(callee(call))}


@lru_cache(maxsize=4096)
def text_of(node: ast.AST) -> str:
    """Returns the node's source, truncated to `MAX_OPERAND` characters."""
    text = ast.unparse(node)
    return text if len(text) <= MAX_OPERAND else text[: MAX_OPERAND - 3] + "..."


def _takes_a_test_case(call: ast.Call) -> bool:
    """Returns whether the call is like `compare(self, a, b)`, where the operands come second and third."""
    return len(call.args) > 2 and ast.unparse(call.args[0]) in ("self", "cls", "None")


def _takes_a_label(call: ast.Call) -> bool:
    """Returns whether the call is like `compare("dx", a, b)`."""
    match call.args:
        case [ast.Constant(str()) | ast.JoinedStr(), _, _, *_]:
            return True
        case [ast.Name(name), _, _, *_]:
            return _LABEL.fullmatch(name) is not None
    return False


def receiver(call: ast.Call) -> list[ast.expr]:
    """Returns the tensor in `tensor.allclose(other)` as a list of one, or an empty list for any other call."""
    match call.func:
        case ast.Attribute(owner, "allclose" | "isclose" | "equal" | "eq") if not _MODULES.fullmatch(
            ast.unparse(owner)
        ):
            return [owner]
    return []
