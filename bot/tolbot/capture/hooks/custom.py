"""Hooks a project's own comparators, found in test code or named under `comparators` in the settings."""

import ast
import inspect
import re
import textwrap
from contextlib import ExitStack
from functools import partial
from itertools import dropwhile
from types import FunctionType, ModuleType
from typing import Any
from unittest import SkipTest

import pytest

from tolbot.capture.comparison import Comparison
from tolbot.capture.hooks.common import is_watching, shapes_differ, within_tolerance
from tolbot.capture.sites.check_names import is_method
from tolbot.capture.sites.code_kinds import CodeKind
from tolbot.capture.sites.custom_comparators import compared_parameters, tolerance_parameters
from tolbot.capture.sites.syntax import node_at
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.model.errors import InputError
from tolbot.tensors.conversion import dtype_name, is_numeric
from tolbot.tensors.internals.import_hooks import patch_in_place, when_imported
from tolbot.tensors.internals.monkeypatch import Function

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


def install(watcher: Watcher, stack: ExitStack, names: tuple[str, ...]) -> None:
    """Hooks each comparator in `names` as soon as its module is imported."""
    for name in dict.fromkeys(names):
        module, _, path = name.partition(":") if ":" in name else name.rpartition(".")
        watcher.unimported_comparators.append(name)
        when_imported(stack, module, partial(_hook, watcher, stack, name, path))


def discover(watcher: Watcher, stack: ExitStack, functions: list[FunctionType]) -> None:
    """Hooks those of a test module's functions whose source shows that they are comparators."""
    for function in functions:
        if not watcher.locator.code_kinds.is_declared(function.__code__) and (
            operands := compared_parameters(function.__code__)
        ):
            _reroute(watcher, stack, function, operands)


def _reroute(watcher: Watcher, stack: ExitStack, function: FunctionType, operands: tuple[str, str] | None) -> None:
    watcher.locator.code_kinds.declare(function.__code__, CodeKind.TEST)
    patch_in_place(stack, function, lambda original: _CustomComparator(watcher, original, operands).hook())


def _hook(watcher: Watcher, stack: ExitStack, name: str, path: str, module: ModuleType) -> None:
    if name in watcher.unimported_comparators:
        watcher.unimported_comparators.remove(name)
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
    if not watcher.locator.code_kinds.is_declared(function.__code__):
        _reroute(watcher, stack, function, None)


def _operand_names(function: Function) -> list[str]:
    """Returns the names of the parameters that may hold the operands.

    Outside a class, `self` may be a test case or, as in PyTorch's signatures, a tensor. Only a call shows which.
    """
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [name for name in named if name not in ("self", "cls") or not is_method(function.__code__)]


def _returns_verdict(function: Function) -> bool:
    """Returns whether the comparator may return its verdict. False if it fails only by raising."""
    if function.__name__.lstrip("_").startswith("assert"):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return True
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value)
    return any(not re.match(r"(True|None)$|[\w.]*assert", ast.unparse(value)) for value in values)


def _is_a_verdict(error: BaseException, comparator: Function) -> bool:
    """Returns whether an exception means that the comparison failed.

    That is so for an assertion, and for what the comparator's own module raises on purpose, unless it skips the test.
    """
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return not isinstance(error, pytest.xfail.Exception)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or last.tb_frame.f_globals is not comparator.__globals__ or isinstance(error, SkipTest | TypeError):
        return False
    return isinstance(node_at(last.tb_frame.f_code, last.tb_lasti), ast.Raise)


class _CustomComparator:
    """The wrapper around one of the project's own comparators."""

    def __init__(self, watcher: Watcher, original: Function, operands: tuple[str, str] | None) -> None:
        """Reads the comparator's signature. `operands` are the parameters that it compares, if those are known."""
        self._watcher, self._original = watcher, original
        self._signature = inspect.signature(original)
        names = _operand_names(original)
        self._operands = operands or names
        self._returns = original.__name__ if _returns_verdict(original) else None
        self._limits = tolerance_parameters(original.__code__)
        positions = [name for name in names if self._signature.parameters[name].kind is not _KEYWORD_ONLY]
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
            actual, expected = [*dropwhile(lambda value: isinstance(value, str), values[on_a_test_case:]), None, None][
                :2
            ]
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
        """Observes a comparator that takes its tolerance as arguments, which an entry replaces."""
        __tracebackhide__ = True
        results: list[_CallResult] = []

        def decide(tolerance: Tolerance) -> bool:
            __tracebackhide__ = True
            if tolerance is not comparison.code:
                call.arguments.update({name: getattr(tolerance, component) for component, name in self._limits.items()})
                if tolerance.rtol and "rtol" not in self._limits and within_tolerance(comparison, tolerance):
                    # It has no `rtol`. Its other checks still run, under an `atol` that covers the entry.
                    size = abs(comparison.expected)
                    size = float(size.max()) if hasattr(size, "max") else size
                    call.arguments[self._limits["atol"]] = tolerance.atol + tolerance.rtol * size
            results.append(self._call(comparison, call))
            return results[0].passed

        seen_as_passed = self._watcher.observe(comparison, decide)
        return results[0].deliver(seen_as_passed)

    def _without_tolerance(self, comparison: Comparison, call: inspect.BoundArguments) -> Any:
        """Observes a comparator that picks its own tolerance.

        If it passes that tolerance to another comparator, the inner call is the check.
        """
        __tracebackhide__ = True
        before = self._watcher.checks_seen
        result = self._call(comparison, call)
        if self._watcher.checks_seen > before:
            return result.deliver(result.passed)
        return result.deliver(self._watcher.observe(comparison, lambda _: result.passed))

    def _call(self, comparison: Comparison, call: inspect.BoundArguments) -> "_CallResult":
        __tracebackhide__ = True
        try:
            result = _CallResult(self._original(*call.args, **call.kwargs), None)
        except (Exception, pytest.fail.Exception) as error:
            if not _is_a_verdict(error, self._original):
                raise
            result = _CallResult(None, error)
        if not result.passed:
            comparison.mismatch = shapes_differ(comparison)
        return result


class _CallResult:
    """What one call returned or raised. Only a boolean is a verdict: some comparators return a count or a share."""

    def __init__(self, value: Any, error: BaseException | None) -> None:
        self._value, self._error = value, error
        returned_false = dtype_name(value) == "bool" and not getattr(value, "shape", ()) and not value
        self.passed = error is None and not returned_false

    def deliver(self, as_passed: bool) -> Any:
        """Returns or raises what the test should see. With `as_passed`, a failure becomes True."""
        __tracebackhide__ = True
        if as_passed:
            return self._value if self.passed else True
        if self._error:
            raise self._error
        return self._value
