"""Evaluates an operand as pytest prints it: `0.5`, `tensor(0.5, device='cuda:0')`, `((2 * 0.25) + 1e-05)`."""

import ast
import operator
import re

_SCALAR = re.compile(r"(?:[tT]ensor|[aA]rray|(?:np|numpy)\.\w+)\(\[*([^,()\[\]]+)\]*(?:,\s*[a-z_]+=[^()]*)?\)")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value_of(text: str) -> float | None:
    """Returns the operand's value, or None for other text, such as source code. An int stays an int."""
    text = _SCALAR.sub(r"\1", text)
    if not re.fullmatch(r"(?:[\d.eE+*/() -]|nan|inf){1,200}", text):
        return None
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError):
        return None


def _evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.Name(id=name):
            return float(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            result: float = _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
            return result
    raise ValueError(node)
