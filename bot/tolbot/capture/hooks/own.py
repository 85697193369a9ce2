"""A project's own comparators, named under `comparators` in the settings."""

import ast
import inspect
import re
import textwrap
from contextlib import ExitStack
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.deciding import is_numeric, is_watching, shapes_differ, within
from tolbot.capture.sites.check_names import is_method
from tolbot.capture.sites.origins import Origin
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.model.errors import InputError
from tolbot.tensors.conversion import dtype_name
from tolbot.tensors.internals.late import reroute, when_imported
from tolbot.tensors.internals.patching import Function

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
_PARAMETERS = {
    "atol": re.compile(r"atol|abs_?(tol|tolerance|err)|tol|tolerance|eps|epsilon"),
    "rtol": re.compile(r"rtol|rel_?(tol|tolerance|err)"),
}


def install(watcher: Watcher, stack: ExitStack, names: tuple[str, ...]) -> None:
    for name in dict.fromkeys(names):
        module, _, path = name.partition(":") if ":" in name else name.rpartition(".")
        watcher.awaited.append(name)
        when_imported(stack, module, partial(_hook, watcher, stack, name, path))


def _hook(watcher: Watcher, stack: ExitStack, name: str, path: str, module: ModuleType) -> None:
    if name in watcher.awaited:
        watcher.awaited.remove(name)
    function: Any = module
    for step in path.split("."):
        function = getattr(function, step, None)
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType) or len(_operand_names(function)) < 2:
        watcher.error = InputError(
            f"pyproject.toml ([tool.tolbot] comparators): {name} is not a Python function of two operands in "
            f'{module.__name__}. Give "package.module:function" or "package.module:Class.method".'
        )
        return
    watcher.locator.origins.declare(function.__code__, Origin.TEST)
    reroute(stack, function, lambda original: _Own(watcher, original).hook())


def _operand_names(function: Function) -> list[str]:
    """Outside a class, `self` may be a test case or, as in PyTorch's signatures, a tensor. Only a call tells."""
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [name for name in named if name not in ("self", "cls") or not is_method(function.__code__)]


def _returns_verdict(function: Function) -> bool:
    """False for one that fails only by raising."""
    if function.__name__.lstrip("_").startswith("assert"):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return True
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value)
    return any(not re.match(r"(True|None)$|[\w.]*assert", ast.unparse(value)) for value in values)


class _Own:
    def __init__(self, watcher: Watcher, original: Function) -> None:
        self._watcher, self._original = watcher, original
        self._signature = inspect.signature(original)
        self._operands = _operand_names(original)
        self._returns = original.__name__ if _returns_verdict(original) else None
        # The parameter that holds each component of the tolerance.
        self._limits = {
            component: name
            for component, pattern in _PARAMETERS.items()
            for name in reversed(self._signature.parameters)
            if pattern.fullmatch(name)
        }
        positions = [name for name in self._operands if self._signature.parameters[name].kind is not _KEYWORD_ONLY]
        self._parameters = tuple(
            (component, name, positions.index(name) if name in positions else None)
            for component, name in self._limits.items()
        )

    def hook(self) -> Function:
        def comparator(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not is_watching(self._watcher):
                return self._original(*args, **kwargs)
            call = self._signature.bind(*args, **kwargs)
            call.apply_defaults()
            values = [call.arguments[name] for name in self._operands]
            on_a_test_case = self._operands[0] in ("self", "cls") and not is_numeric(values[0])
            actual, expected = [*values, None][on_a_test_case:][:2]
            if not is_numeric(actual) or not is_numeric(expected):
                return self._original(*args, **kwargs)
            limits = {component: call.arguments[name] for component, name in self._limits.items()}
            known = bool(limits) and all(isinstance(limit, int | float) for limit in limits.values())
            code = Tolerance(**{component: float(limit) for component, limit in limits.items() if known})
            comparison = Comparison(self._original.__name__, actual, expected, code, self._returns, governed=known)
            comparison.equal_nan = call.arguments.get("equal_nan") is not False
            comparison.parameters = self._parameters
            return (self._with_tolerance if known else self._without_tolerance)(comparison, call)

        return comparator

    def _with_tolerance(self, comparison: Comparison, call: inspect.BoundArguments) -> Any:
        __tracebackhide__ = True
        ended: list[_Ending] = []

        def decide(tolerance: Tolerance) -> bool:
            __tracebackhide__ = True
            if tolerance is not comparison.code:
                call.arguments.update({name: getattr(tolerance, part) for part, name in self._limits.items()})
                if tolerance.rtol and "rtol" not in self._limits and within(comparison, tolerance):
                    # It has no `rtol`. Its other checks still run, under an `atol` that covers the entry.
                    size = abs(comparison.expected)
                    size = float(size.max()) if hasattr(size, "max") else size
                    call.arguments[self._limits["atol"]] = tolerance.atol + tolerance.rtol * size
            ended.append(self._call(comparison, call))
            return ended[0].passed

        seen_as_passed = self._watcher.observe(comparison, decide)
        return ended[0].deliver(seen_as_passed)

    def _without_tolerance(self, comparison: Comparison, call: inspect.BoundArguments) -> Any:
        """It picks its tolerance inside. If it hands that to another comparator, that call is the check."""
        __tracebackhide__ = True
        before = self._watcher.checks_seen
        ending = self._call(comparison, call)
        if self._watcher.checks_seen > before:
            return ending.deliver(ending.passed)
        return ending.deliver(self._watcher.observe(comparison, lambda _: ending.passed))

    def _call(self, comparison: Comparison, call: inspect.BoundArguments) -> "_Ending":
        __tracebackhide__ = True
        try:
            ending = _Ending(self._original(*call.args, **call.kwargs), None)
        except AssertionError as error:
            ending = _Ending(None, error)
        if not ending.passed:
            comparison.mismatch = shapes_differ(comparison)
        return ending


class _Ending:
    """How one call ended. Only a boolean is a verdict: some comparators return a count or a share."""

    def __init__(self, value: Any, error: AssertionError | None) -> None:
        self._value, self._error = value, error
        refused = dtype_name(value) == "bool" and not getattr(value, "shape", ()) and not value
        self.passed = error is None and not refused

    def deliver(self, as_passed: bool) -> Any:
        __tracebackhide__ = True
        if as_passed:
            return self._value if self.passed else True
        if self._error:
            raise self._error
        return self._value
