"""Walks from a comparator up to the test, to find the check that a comparison belongs to."""

import ast
import re
import sys
from dataclasses import dataclass
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import NamedTuple

from tolbot.capture.sites import check_names
from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds, starts_test_body
from tolbot.capture.sites.equalities import is_an_equality
from tolbot.capture.sites.expressions import without_conversions
from tolbot.capture.sites.literals import Calls, calls_of
from tolbot.capture.sites.pass_rates import tally_of
from tolbot.capture.sites.result_use import EXPECTS_FAILURE, ResultUse, context_managers, failure_is_caught, result_use
from tolbot.capture.sites.syntax import callee, running_node

_Step = tuple[FrameType, ast.AST | None]
_COMPREHENSION = re.compile(r"<(genexpr|listcomp|dictcomp|setcomp)>")


@dataclass(frozen=True, eq=False)
class Site:
    """One path through test code to a comparator."""

    name: str
    # The name that releases up to daa9d40 gave it, which was taken from a decorator's wrapper.
    former: str | None
    file: str
    line: int
    # The operands as written, in the comparator's order.
    sides: tuple[str, str]
    # The same, but for a bound the two values that its metric compares.
    operands: tuple[str, str]
    discarded: bool
    # The test function and the helpers between it and the comparator.
    functions: tuple[CodeType, ...]
    # (frame, variable) for each `with variable:` around it. These may hold `pytest.raises` in some tests only.
    managers: tuple[tuple[int, str], ...]
    # The comparator's call or the inequality, and the path to it.
    node: ast.AST | None
    calls: Calls
    code_kinds: CodeKinds
    # The inequality that asserts how many such comparisons are close, if no single one is asserted.
    tally: ast.AST | None
    # Each function on the path, innermost first, with the node that it was running.
    steps: tuple[tuple[CodeType, ast.AST | None], ...]

    def place(self) -> str:
        """Describes the path by the source alone, so that every process gets the same text."""
        called = (None, *(code for code, _ in self.steps))
        parts = [check_names.place_of(*step, inner) for step, inner in zip(self.steps, called, strict=False)]
        return " > ".join(reversed(parts))


class Claim(NamedTuple):
    """A bound's inequality, which a hook has already parsed."""

    node: ast.AST
    metric: ast.expr
    # As in `Inequality`.
    flipped: bool
    negated: bool
    # The two values that the metric compares, if the source shows them.
    operands: tuple[ast.expr, ast.expr] | None
    is_tally: bool


class Locator:
    """Finds the `Site` of the comparison that is running, and caches it by call path."""

    def __init__(self, code_kinds: CodeKinds) -> None:
        self.code_kinds = code_kinds
        # The file of the last library frame that kept a comparison from being a check.
        self.blocked_by: str | None = None
        self._sites: dict[tuple[object, ...], tuple[Site | None, list[CodeType]]] = {}
        self._by_stack: dict[tuple[object, ...], tuple[Site, list[CodeType]]] = {}

    def find(self, test: CodeType | None, returns: str | None, claim: Claim | None = None) -> Site | None:
        """Returns the site of the running comparison, or None if it is not a check.

        `returns` is the name of a comparator that returns its verdict, or None for one that raises.
        """
        stack = returns, id(test), call_path(sys._getframe(1), test)
        if known := self._by_stack.get(stack):
            return known[0]
        site = self._find(test, returns, claim)
        if site and not site.managers:
            self._by_stack[stack] = site, [frame.f_code for frame, _ in walk_stack(sys._getframe(1))]
        return site

    def _find(self, test: CodeType | None, returns: str | None, claim: Claim | None) -> Site | None:
        frames = self._frames(test)
        if not frames:
            return None
        places = [(id(frame.f_code), frame.f_lasti) for frame in frames]
        key = (returns, claim.node if claim else places[0], *places[1:])
        if key not in self._sites:
            # Holding the code objects keeps their ids from being reused.
            self._sites[key] = self._site(frames, returns, claim), [frame.f_code for frame in frames]
        site = self._sites[key][0]
        if site and any(_expects_failure(frames[index], name) for index, name in site.managers):
            return None
        return site

    def _frames(self, test: CodeType | None) -> list[FrameType]:
        """Returns the test code's frames from the comparator's caller out to the test.

        Returns an empty list if library code or pytest lies between.
        """
        stack: list[tuple[FrameType, CodeKind]] = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and not starts_test_body(frame):
            stack.append((frame, CodeKind.TEST if frame.f_code is test else self.code_kinds.of(frame)))
            if frame.f_code is test:
                break
            frame = frame.f_back
        else:
            stack = _up_to_outermost_test_frame(stack, test)
        for frame, kind in stack:
            if kind in (CodeKind.LIBRARY, CodeKind.RUNNER):
                self.blocked_by = frame.f_code.co_filename
                return []
        return [frame for frame, kind in stack if kind is CodeKind.TEST]

    def _site(self, frames: list[FrameType], returns: str | None, claim: Claim | None) -> Site | None:
        nodes = [running_node(frame) for frame in frames]
        if claim:
            nodes[0] = claim.node
        if any(node and failure_is_caught(node) for node in nodes):
            return None
        if returns and not claim:
            nodes[0] = _call_to(returns, nodes[0], frames[0])
        # A comprehension's own frame already points into the source of the frame that runs it.
        steps = [
            step
            for index, step in enumerate(zip(frames, nodes, strict=True))
            if not (index and _COMPREHENSION.fullmatch(frames[index - 1].f_code.co_name))
        ]
        use, tally = (ResultUse.ASSERTED, None)
        if returns:
            use, tally = _verdict_use([node for _, node in steps], close=not (claim and claim.negated))
        if use is ResultUse.OTHER and not tally:
            return None
        written = tuple((frame.f_code, node) for frame, node in steps)
        steps[0] = steps[0][0], check_names.as_call(steps[0][1], claim.metric if claim else None, returns)
        unwrapped = self._without_wrappers(steps)
        outer, statement = unwrapped[-1]
        calls = [node for _, node in steps if isinstance(node, ast.Call)]
        helpers = [frame for frame, node in steps if isinstance(node, ast.Call)]
        sides = _sides(check_names.operand_texts(calls[0], labelled=True) if calls else None, calls, helpers)
        compared = (
            claim and claim.operands and tuple(check_names.text_of(without_conversions(o)) for o in claim.operands)
        )
        return Site(
            name=_name(unwrapped),
            former=_name(steps) if len(unwrapped) < len(steps) else None,
            file=self.code_kinds.relative(outer.f_code.co_filename),
            line=getattr(statement, "lineno", None) or outer.f_lineno or 0,
            sides=sides,
            operands=_sides(compared, calls, helpers) if compared else sides,
            discarded=use is ResultUse.DISCARDED,
            functions=tuple(frame.f_code for frame in frames),
            managers=tuple(
                (index, manager.id)
                for index, node in enumerate(nodes)
                for manager in (context_managers(node) if node else ())
                if isinstance(manager, ast.Name)
            ),
            node=nodes[0],
            calls=calls_of(frames),
            code_kinds=self.code_kinds,
            tally=tally,
            steps=written[: len(unwrapped)],
        )

    def _without_wrappers(self, steps: list[_Step]) -> list[_Step]:
        """Drops the outer frames of decorator wrappers, which may pose as the test as `parameterized.expand`'s does."""
        while len(steps) > 1:
            (inner, _), (outer, call) = steps[-2:]
            forwards = isinstance(call, ast.Call) and any(isinstance(argument, ast.Starred) for argument in call.args)
            enters_the_test = [frame.f_code.co_name.startswith("test") for frame in (outer, inner)] == [False, True]
            if self.code_kinds.of(outer) is CodeKind.TEST and not (forwards and enters_the_test):
                break
            steps = steps[:-1]
        return steps


def call_path(frame: FrameType | None, test: CodeType | None) -> tuple[int, ...]:
    """Returns the code id and instruction of each frame, out to the test's."""
    path: tuple[int, ...] = ()
    while frame is not None:
        code = frame.f_code
        path += id(code), frame.f_lasti
        frame = None if code is test else frame.f_back
    return path


def _up_to_outermost_test_frame(
    stack: list[tuple[FrameType, CodeKind]], test: CodeType | None
) -> list[tuple[FrameType, CodeKind]]:
    """Trims a stack that never reaches the test function, as in fixtures, threads, or behind some decorators."""
    end = next((i for i, (_, kind) in enumerate(stack) if kind is CodeKind.RUNNER), len(stack))
    in_tests = [i for i in range(end) if stack[i][1] is CodeKind.TEST]
    in_file = [i for i in in_tests if test and stack[i][0].f_code.co_filename == test.co_filename]
    outside_torch = [i for i in in_tests if not str(stack[i][0].f_globals.get("__name__")).startswith("torch.")]
    return stack[: max(in_file or outside_torch or in_tests, default=-1) + 1]


def _call_to(comparator: str, node: ast.AST | None, frame: FrameType) -> ast.AST | None:
    """Returns the node that calls the comparator, or None unless the frame calls it directly.

    TorchScript and C++ call it without a frame of their own.
    """
    if comparator == "eq" and is_an_equality(node):
        return node
    if comparator in ("==", "eq"):
        return node if isinstance(node, ast.Compare) and all(type(op) is ast.Eq for op in node.ops) else None
    if isinstance(node, ast.Assert):  # Older pytest gives all of a rewritten assertion one position.
        calls = [inner for inner in ast.walk(node.test) if callee(inner) == comparator]
        return calls[0] if calls and len({result_use(call) for call in calls}) == 1 else None
    if not isinstance(node, ast.Call):
        return node
    name = callee(node)
    target = frame.f_locals.get(name, frame.f_globals.get(name))
    known = name == comparator or getattr(getattr(target, "func", target), "__name__", None) == comparator
    return node if known else None


def _verdict_use(nodes: list[ast.AST | None], close: bool) -> tuple[ResultUse, ast.AST | None]:
    """Returns how the verdict is used, following `return`s outward, and the pass rate that counts it, if any."""
    for node in nodes:
        use = result_use(node, close) if node else ResultUse.OTHER
        if use is not ResultUse.RETURNED:
            tally = tally_of(node, close) if node and use is ResultUse.OTHER else None
            return use, tally.inequality if tally else None
        close = True
    return ResultUse.DISCARDED, None


def _name(steps: list[_Step]) -> str:
    """Returns the check's name: the outermost call, then each inner call that is one of several in its helper."""
    parts = []
    for index, (_, node) in enumerate(steps):
        called = steps[index - 1][0].f_code if index else None
        if isinstance(node, ast.Call) and (index == len(steps) - 1 or check_names.is_one_of_several(node)):
            parts.append(check_names.call_name(node, called))
    return " > ".join(reversed(parts)) or f"comparison in {steps[0][0].f_code.co_name}"


def _sides(texts: tuple[str, ...] | None, calls: list[ast.Call], frames: list[FrameType]) -> tuple[str, str]:
    """Returns the operands' texts, following each out through the helpers that received it as a parameter."""
    sides = list(texts or ("the first operand", "the second operand"))
    for helper, call in zip(frames, calls[1:], strict=False):
        parameters = check_names.parameters_filled(call, helper.f_code)
        positional = takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)
        given = dict(zip(parameters, positional, strict=False)) | {k.arg or "": k.value for k in call.keywords}
        sides = [check_names.text_of(given[side]) if side in given else side for side in sides]
    return sides[0], sides[1]


def _expects_failure(frame: FrameType, variable: str) -> bool:
    manager = frame.f_locals.get(variable, frame.f_globals.get(variable))
    return EXPECTS_FAILURE.search(type(manager).__name__) is not None
