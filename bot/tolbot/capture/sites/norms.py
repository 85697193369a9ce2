"""Reads a bound's metric as a norm of one difference, if the source shows that it is one."""

import ast
import math
import re
from typing import NamedTuple

from tolbot.capture.sites.differences import Subtraction, call_operands
from tolbot.capture.sites.expressions import possible_values, without_conversions
from tolbot.capture.sites.syntax import callee, enclosing_function, nodes_in

_KEEPS = re.compile(r"item|float")
# What each function does to the difference, in order. A number is a power of its magnitude.
_STEPS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(("sub", "subtract"), ()),
    **dict.fromkeys(("abs", "abs_", "fabs", "absolute"), (1,)),
    **dict.fromkeys(("max", "amax"), ("max",)),
    **dict.fromkeys(("norm", "vector_norm", "dist"), (2, "sum", 0.5)),
    "square": (2,),
    "sqrt": (0.5,),
    "sum": ("sum",),
    "mean": ("mean",),
    "l1_loss": (1, "mean"),
    "mse_loss": (2, "mean"),
}


class Norm(NamedTuple):
    """The metric `vector_norm(difference, order) ** power`, with a mean in place of the norm's sum if `is_mean`."""

    order: float
    power: float
    is_mean: bool

    def metric_value(self, norm: float, elements: int) -> float:
        """Returns the metric's value for a difference that has this vector norm and number of elements."""
        return float((norm / (elements if self.is_mean else 1) ** (1 / self.order)) ** self.power)


def norm_of(subtraction: Subtraction) -> Norm | None:
    """Returns the norm that the metric takes of the subtraction.

    Returns None if the metric is anything else: signed, scaled, sliced or masked, or reduced along one dimension.
    """
    route = subtraction.route
    if route[-1] is not subtraction.node:
        return None
    power, reduction, order = 0.0, "", math.inf
    for node, inner in zip(route[::-1], (None, *route[:0:-1]), strict=True):
        if (steps := _steps(node, inner)) is None:
            return None
        for step in steps:
            if not isinstance(step, str):
                power = (power or 1) * step
            elif not power:
                return None
            elif not reduction:
                reduction, order = step, math.inf if step == "max" else power
    return Norm(order, power, reduction == "mean") if power else None


def _steps(node: ast.AST, inner: ast.AST | None) -> tuple[float | str, ...] | None:
    """Returns what an expression does to `inner`, the next one on the route, or None if that is no part of a norm.

    For the subtraction itself, `inner` is None.
    """
    match node:
        case ast.BinOp(_, ast.Sub()) if inner is None:
            return ()
        case ast.BinOp(_, ast.Pow(), ast.Constant(2 | 0.5 as power)):
            return (float(power),)  # type: ignore[arg-type]
        case ast.Name(name) if len(possible_values(node)) <= 1:
            changed = (assignment.target for assignment in nodes_in(enclosing_function(node), ast.AugAssign))
            return None if any(getattr(target, "id", None) == name for target in changed) else ()
        case ast.Call():
            enters = inner is not None and enclosing_function(inner) is not enclosing_function(node)
            if enters or without_conversions(node) is not node or _KEEPS.fullmatch(callee(node)):
                return ()
            rest = call_operands(node)[1 if inner else 2 :]
            if callee(node) == "pow" and [getattr(argument, "value", None) for argument in rest] == [2]:
                return (2,)
            return None if rest or node.keywords else _STEPS.get(callee(node))
    return None
