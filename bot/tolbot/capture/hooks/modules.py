"""Finds the modules of test code, whether imported already or later, and the functions in them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from _pytest.assertion import rewrite

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.tensors.internals.monkeypatch import Function, replace

# Takes a module's functions, its variables, and whether pytest rewrote it while the hooks were installed.
Visit = Callable[[list[FunctionType], dict[str, Any], bool], None]


def visit_test_code(stack: ExitStack, code_kinds: CodeKinds, visit: Visit) -> None:
    """Calls `visit` for each module of test code that is imported already, and for each that is imported later."""

    def visit_module(module: ModuleType, rewritten: bool = False) -> None:
        variables = vars(module)
        file = variables.get("__file__")
        if isinstance(file, str) and code_kinds.is_helper(file, variables.get("__name__", "")):
            visit(functions_of(variables), variables, rewritten)

    def wrap_pytest_loader(original: Function) -> Function:
        def exec_module(hook: Any, module: ModuleType) -> None:
            __tracebackhide__ = True
            original(hook, module)
            visit_module(module, rewritten=True)

        return exec_module

    def wrap_python_loader(original: Function) -> Function:
        """Wraps the loader of test code only. Each module has its own, so other imports get no extra frame."""

        def create_module(loader: SourceFileLoader, spec: ModuleSpec) -> Any:
            def exec_module(module: ModuleType) -> None:
                __tracebackhide__ = True
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                visit_module(module)

            if code_kinds.is_helper(loader.path, spec.name):
                vars(loader)["exec_module"] = exec_module
            return original(loader, spec)

        return create_module

    replace(stack, rewrite.AssertionRewritingHook, "exec_module", wrap_pytest_loader)
    replace(stack, SourceFileLoader, "create_module", wrap_python_loader)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            visit_module(module)


def functions_of(variables: dict[str, Any]) -> list[FunctionType]:
    """Returns the functions that a module's own file defines."""
    return list(_functions(list(variables.values()), variables["__file__"], variables["__name__"], set()))


def _functions(values: list[Any], file: str, module: str, seen: set[int]) -> Iterator[FunctionType]:
    """Yields the functions among `values`, also those in classes and behind decorators.

    It uses `type`, since `isinstance` would trigger a lazy object.
    """
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        inner = []
        if type(value) is FunctionType:
            if value.__code__.co_filename == file:
                yield value
            inner = [vars(value).get("__wrapped__")]
            for cell in value.__closure__ or ():
                with suppress(ValueError):
                    inner.append(cell.cell_contents)
        elif type(value) in (staticmethod, classmethod):
            inner = [value.__func__]
        elif issubclass(type(value), type) and vars(value).get("__module__") == module:
            inner = list(vars(value).values())
        yield from _functions(inner, file, module, seen)
