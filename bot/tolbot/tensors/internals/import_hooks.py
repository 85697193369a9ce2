"""Hooks functions of modules that may not be imported yet, and that tests may already have imported by name."""

from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any

import wrapt

from tolbot.tensors.internals.monkeypatch import Function, never_compiled

# The file name of the code that hooks put into other modules' functions.
HOOK_FILE = "<tolbot hook>"
_RELAY = """
def outer({cells}):
    def relay(*args, **kwargs):
        __tracebackhide__ = True
        return ("hook" if args is not None else [{cells}])(*args, **kwargs)
    return relay
"""


def when_imported(stack: ExitStack, name: str, hook: Callable[[ModuleType], None]) -> None:
    """Calls `hook` with the module once it is imported. Closing `stack` disarms it, as wrapt cannot remove hooks."""
    armed = [hook]
    stack.callback(armed.clear)
    wrapt.register_post_import_hook(lambda module: armed[0](module) if armed else None, name)


def patch_in_place(stack: ExitStack, function: FunctionType, wrap: Callable[[Function], Function]) -> None:
    """Swaps the function's code until `stack` closes, so that every name bound to it calls `wrap(original)`."""
    code, attributes = function.__code__, dict(vars(function))
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(original).update(attributes)
    function.__code__ = _relay(never_compiled(wrap(original)), code)
    # `inspect` follows this to the signature and the source.
    vars(function)["__wrapped__"] = original
    never_compiled(function)
    stack.callback(setattr, function, "__dict__", attributes)
    stack.callback(setattr, function, "__code__", code)


def _relay(hook: Function, like: CodeType) -> CodeType:
    """Returns code that calls `hook`, held as a constant since the code runs with another's globals and closure."""
    cells = [f"cell{index}" for index in range(len(like.co_freevars))]
    scope: dict[str, Any] = {}
    exec(compile(_RELAY.format(cells=", ".join(cells)), HOOK_FILE, "exec"), scope)
    code: CodeType = scope["outer"](*cells).__code__
    constants = tuple(hook if constant == "hook" else constant for constant in code.co_consts)
    return code.replace(co_consts=constants, co_name=like.co_name, co_qualname=like.co_qualname)
