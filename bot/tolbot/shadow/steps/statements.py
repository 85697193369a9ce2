"""Notes when each changed statement runs, and what it gives. Python's arithmetic and views leave no operator to see."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cache
from inspect import getattr_static
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch

from tolbot.protocol.steps import Execution, Signature, Value, WatchedStatement
from tolbot.shadow.steps.signatures import flat_values, signature_of
from tolbot.shadow.tape.call_site import is_user_file
from tolbot.shadow.tape.ops import Kind
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.chunks import iter_chunks
from tolbot.tensors.dtypes import bits
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import never_compiled

# For one statement: how many executions are noted, and how many of those with their values.
_MAX_EXECUTIONS, _MAX_WITH_VALUES = 4096, 32
_MAX_ITEMS, _MAX_DEPTH = 16, 3
_HELD_BY_A_MODULE = "_modules", "_parameters", "_buffers"
_PLAIN = bool, str, bytes, slice, range, type(None), torch.dtype, torch.device


class StatementTracer:
    """A trace function that follows only the functions which hold a changed statement."""

    def __init__(self, storages: Storages, statements: Mapping[str, Sequence[WatchedStatement]]) -> None:
        self.executions: list[Execution] = []
        self._storages, self._statements = storages, statements
        self._counts: Counter[int] = Counter()
        self._open: dict[FrameType, tuple[WatchedStatement, Execution]] = {}
        self._lines_of = cache(self._changed_lines)

    @contextmanager
    def running(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            self._open.clear()

    def _changed_lines(self, file: str) -> dict[int, WatchedStatement]:
        return {line: each for each in self._statements.get(os.path.realpath(file), ()) for line in each.lines}

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code.co_name.startswith("<"):  # A comprehension or a lambda is part of its statement.
            return None
        if frame.f_back in self._open and is_user_file(code.co_filename):
            arguments = {f"{code.co_name}({name})": value for name, value in frame.f_locals.items() if name != "self"}
            self._note(self._open[frame.f_back][1], arguments)
        lines = self._lines_of(code.co_filename)
        if (header := lines.get(code.co_firstlineno)) and header.is_header and (execution := self._begin(header)):
            self._note(execution, {target: _look_up(target, frame) for target in header.targets})
        return self._on_line if _holds_any(code, lines) else None

    @never_compiled
    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        statement = self._lines_of(frame.f_code.co_filename).get(frame.f_lineno) if event == "line" else None
        if event != "exception" and frame in self._open and self._open[frame][0] is not statement:
            ended, execution = self._open.pop(frame)
            execution.end = len(self._storages.ops)
            execution.autograd_nodes = range(execution.autograd_nodes.start, torch._C._autograd._get_sequence_nr())
            values = {target: _look_up(target, frame) for target in ended.targets}
            if ended.body:
                values["branch"] = event == "line" and frame.f_lineno in ended.body
            elif event == "return" and not values:
                values["return"] = argument
            self._note(execution, values)
        if statement and not statement.is_header and frame not in self._open and (begun := self._begin(statement)):
            self._open[frame] = statement, begun
        return self._on_line

    def _begin(self, statement: WatchedStatement) -> Execution | None:
        self._counts[statement.id] += 1
        if self._counts[statement.id] > _MAX_EXECUTIONS:
            return None
        now, node = len(self._storages.ops), torch._C._autograd._get_sequence_nr()
        self.executions.append(Execution(statement.id, now, now, range(node, node), {}))
        return self.executions[-1]

    def _note(self, execution: Execution, values: Mapping[str, Any]) -> None:
        if self._counts[execution.statement] > _MAX_WITH_VALUES or torch.compiler.is_compiling():
            return
        for name, value in values.items():
            # An exception here would surface in the test.
            with unobserved(), suppress(Exception):
                parts: list[tuple[Signature, int]] = []
                made_at: list[int] = []
                text = self._describe(value, parts, made_at, _MAX_DEPTH)
                in_place = any(index >= execution.start and self._storages.ops[index].written for index in made_at)
                execution.values[name] = Value(text, tuple(parts), tuple(made_at), in_place)

    def _describe(self, value: Any, parts: list[tuple[Signature, int]], made_at: list[int], depth: int) -> str:
        """Returns the text of a `Value`, and adds to its other fields. Raises `TypeError` for any other object."""
        if isinstance(value, _PLAIN):
            return repr(value)[:200]
        if isinstance(value, float | int):
            parts.append((signature_of(flat_values(torch.tensor(float(value), dtype=torch.float64, device="cpu"))), 48))
            return "number"
        if isinstance(value, torch.Tensor) and is_plain(value):
            version = self._storages.version(value)
            if version and version.op.kind is Kind.EMPTY:
                raise TypeError
            leading = [chunk for _, (chunk,) in islice(iter_chunks(value), 1)]
            parts += [(signature_of(flat_values(chunk)), min(bits(value.dtype), 48)) for chunk in leading]
            made_at += [version.op.index] if version else []
            return f"tensor{tuple(value.shape)}{value.requires_grad}"
        if isinstance(value, list | tuple | dict) and depth and len(value) <= _MAX_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            return f"({', '.join(self._describe(item, parts, made_at, depth - 1) for item in items)})"
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer) or is_dataclass(value):
            public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            settings = public | public.get("defaults", {})
            plain = [f"{name}={each!r}" for name, each in settings.items() if isinstance(each, (*_PLAIN, int, float))]
            layers = islice(vars(value).get("_modules", {}).values() if depth else (), _MAX_ITEMS)
            inside = [self._describe(layer, parts, made_at, depth - 1) for layer in layers]
            return f"{type(value).__name__}({', '.join((*plain, *inside))})"
        raise TypeError


def _holds_any(code: CodeType, lines: Mapping[int, WatchedStatement]) -> bool:
    return bool(lines) and any(line in lines for *_, line in code.co_lines())


def _look_up(target: str, frame: FrameType) -> Any:
    """Returns the value of a name such as `eps` or `self.eps`, without running any of the project's code."""
    first, *attributes = target.split(".")
    value = frame.f_locals.get(first, ...)
    for name in attributes:
        held = (vars(value).get(kind, {}) for kind in _HELD_BY_A_MODULE) if isinstance(value, torch.nn.Module) else ()
        value = next((each[name] for each in held if name in each), getattr_static(value, name, ...))
    return value
