"""Describes the parameters behind a positional test id such as `[dtype0]`, identically on every run and machine."""

import ast
import enum
import functools
import hashlib
import inspect
import linecache
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from pathlib import PurePath
from types import CodeType
from typing import Any

import pytest
import torch

_MAX_DEPTH, _MAX_ITEMS, _MAX_LENGTH = 4, 64, 120
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def parameters_of(items: Iterable[pytest.Item]) -> dict[str, str]:
    """Returns a description of the positional parameters of each test that has some, by test id.

    Call it before any test runs: tests share their parameters, and some change them.
    """
    described: dict[int, str] = {}
    found = {}
    for item in items:
        parts = []
        for name, value in _positional_parameters(item):
            if id(value) not in described:
                described[id(value)] = _shorten(describe(value))
            parts.append(f"{name}={described[id(value)]}")
        if parts:
            found[item.nodeid] = ", ".join(parts)
    return found


def _positional_parameters(item: pytest.Item) -> Iterator[tuple[str, object]]:
    """Yields the name and value of each parameter that the test's id shows only as a number.

    pytest numbers the values that it cannot print, and ids that would be identical, as those of lambdas are.
    """
    if spec := getattr(item, "callspec", None):
        for name, value in sorted(spec.params.items()):
            is_lambda = inspect.isfunction(value) and value.__name__ == "<lambda>" and "<lambda>" in spec.id
            if is_lambda or re.search(rf"(?:^|-){re.escape(name)}\d+(?:-|$)", spec.id):
                yield name, value


def describe(value: Any, depth: int = _MAX_DEPTH) -> str:
    """Returns a stable description of a value, or its type's name if inspecting it raises, as any project code may."""
    try:
        return _describe_simple(value) or (_describe_compound(value, depth - 1) if depth else type(value).__name__)
    except Exception:
        return type(value).__name__


def _describe_simple(value: Any) -> str | None:
    """Describes a scalar, path, type, tensor or array. Returns None for anything else."""
    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case float():
            # A number with more digits than `:g` shows was not typed in, and may be random.
            return f"{value:g}" if float(f"{value:g}") == value else "float"
        case str():
            return repr(_ADDRESS.sub("0x", os.path.basename(value) if os.path.isabs(value) else str(value)))
        case PurePath():
            return repr(value.name)
        case torch.device():
            return value.type
        case None | int() | range() | slice() | torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
        case type():
            return value.__name__
    if type(value).__module__.startswith("numpy") and getattr(value, "shape", None) == ():
        return _describe_simple(value.item()) if hasattr(value, "item") else str(value)
    if hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "__dataclass_fields__"):
        return None if isinstance(value, tuple) else f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return None


def _describe_compound(value: Any, depth: int) -> str:
    """Describes a container, module, function or other object by its parts."""

    def listed(values: Iterable[object]) -> list[str]:
        return [describe(element, depth) for element in islice(values, _MAX_ITEMS)]

    def named(fields: Mapping[Any, object]) -> list[str]:
        return sorted(f"{key}={text}" for key, text in zip(listed(fields), listed(fields.values()), strict=True))

    name = type(value).__name__
    match value:
        case Mapping():
            return f"{{{', '.join(named(value))}}}"
        case Set():
            return f"{{{', '.join(sorted(describe(element, depth) for element in value))}}}"
        case bytes():
            parts = [str(len(value))]
        case Sequence():
            return f"({', '.join(listed(value))})"
        case torch.nn.Module():
            settings = [] if "tensor(" in value.extra_repr() else [_ADDRESS.sub("0x", value.extra_repr())]
            parts = [*filter(None, settings), *listed(value.parameters(recurse=False)), *listed(value.children())]
        case functools.partial():
            name, parts = describe(value.func, depth), [*listed(value.args), *named(value.keywords)]
        case _ if inspect.isfunction(value):
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            if value.__name__ == "<lambda>":
                name, parts = _lambda_source(value.__code__), [*listed(cells), *listed(value.__defaults__ or ())]
            else:
                name, parts = value.__name__, listed(cells if "<locals>" in value.__qualname__ else ())
            return f"{name}[{', '.join(parts)}]" if parts else name
        case _ if isinstance(getattr(value, "__name__", None), str):
            return str(value.__name__)
        case _:
            keys = getattr(value, "__dataclass_fields__", None) or getattr(value, "__slots__", None) or vars(value)
            parts = named({key: getattr(value, key) for key in sorted(keys) if not key.startswith("_")})
    return f"{name}({', '.join(parts)})"


def _lambda_source(code: CodeType) -> str:
    """Returns the source of a lambda. Its bytecode would differ between Python versions."""
    starts = {(line, column) for line, _, column, _ in code.co_positions()}
    for node in _lambdas(code.co_filename):
        body = (part for part in ast.walk(node.body) if isinstance(part, ast.expr))
        if node.lineno == code.co_firstlineno and any((part.lineno, part.col_offset) in starts for part in body):
            return ast.unparse(node)
    return "lambda"


@functools.lru_cache(maxsize=8)
def _lambdas(filename: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))) if isinstance(node, ast.Lambda)]


def _shorten(text: str) -> str:
    """Returns `text` if it is short, and otherwise its start followed by a hash of the whole."""
    data = text.encode(errors="replace")
    return (
        data.decode()
        if len(text) <= _MAX_LENGTH
        else f"{data.decode()[:80]}... {hashlib.sha256(data).hexdigest()[:12]}"
    )
