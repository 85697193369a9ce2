"""Rewrites a kernel's source so that Python runs it as Triton's compiler reads it."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType


@cache
def rewritten(kernel: FunctionType) -> CodeType:
    """Returns a kernel function's code, with its own line numbers, and with calls where the two languages differ.

    Those go to the globals `_callee`, `_attribute`, `_assigned`, `_unpacked`, `_joined` and `_negated`. What it took
    from a closure is now global too.
    """
    code = kernel.__code__
    lines, first = inspect.getsourcelines(code)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    function = tree.body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = [_Rewriter().visit(statement) for statement in function.body]
    module = compile(ast.increment_lineno(ast.fix_missing_locations(tree), first - 1), code.co_filename, "exec")
    return next(item for item in module.co_consts if isinstance(item, CodeType) and item.co_name == function.name)


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("_callee", node.func, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_read = isinstance(node.ctx, ast.Load)
        return _call("_attribute", node, node.value, ast.Constant(node.attr)) if is_read else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call("_unpacked" if isinstance(node.targets[0], ast.Tuple) else "_assigned", node, node.value)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
        links = [ast.copy_location(ast.Compare(left, [op], [right]), node) for (left, right), op in pairs]
        return node if len(links) == 1 else _join(node, links, is_and=True)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        return _join(node, node.values, is_and=isinstance(node.op, ast.And))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_negated", node, node.operand) if isinstance(node.op, ast.Not) else node


def _join(place: ast.AST, operands: Sequence[ast.expr], *, is_and: bool) -> ast.expr:
    nothing = ast.arguments([], [], None, [], [], None, [])
    return _call("_joined", place, ast.Constant(is_and), *(ast.Lambda(nothing, operand) for operand in operands))


def _call(name: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(args), []), place)
