"""Traces a Triton launch: all its programs, or a sample of them if that would cost too much."""

import inspect
import math
import random
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import mangle_type

from tolbot.shadow.tape.call_site import is_user_file
from tolbot.shadow.tape.trace import NoFloat64Error, Trace
from tolbot.shadow.tape.triton.arguments import Descriptor, Launch, Pointer, is_one, tuple_like
from tolbot.shadow.tape.triton.builder import SEMANTIC
from tolbot.shadow.tape.triton.language import tracing
from tolbot.shadow.tape.triton.memory import ADDRESS_BITS, TracingBuilder

# Limits in steps, which take about 0.1 ms each to trace: for a whole launch, and for a sample of a larger one.
WHOLE, SAMPLE = 40_000, 6_000


def trace_launch(call: Launch, storages: Sequence[torch.Tensor]) -> tuple[Trace, list[torch.Tensor]]:
    """Returns the trace of a launch and, for each storage, a mask of the elements that the traced programs stored."""
    builder, total, done = TracingBuilder(call, storages, most_work=3 * WHOLE), math.prod(call.grid), 0
    builder.set_grid_dim(*call.grid)
    with (
        tracing(builder, interpreted=call.interpreted) as run,
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        arguments = _arguments(call)
        for program in _programs(total, builder):
            builder.set_grid_idx(*map(int, np.unravel_index(program, call.grid)))
            with _naming_the_line():
                run(call.function, *arguments.args, **arguments.kwargs)
            done += 1
    if done < total:
        if builder.shares_output:
            raise NoFloat64Error("it is too large to trace in full, and its programs share an output")
        builder.trace.sample = f"{done:,} of its {total:,} programs"
    return builder.trace, builder.stored


@contextmanager
def _naming_the_line() -> Iterator[None]:
    """Turns an unforeseen error into a reason that quotes the kernel's line."""
    try:
        yield
    except NoFloat64Error:
        raise
    except Exception as error:  # It runs the user's code, and private parts of a compiler.
        lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
        place = f" at `{lines[-1]}`" if lines else ""
        raise NoFloat64Error(f"tracing it failed{place} ({type(error).__name__}: {str(error)[:120]})") from error


def _programs(total: int, builder: TracingBuilder) -> Iterator[int]:
    """Yields the programs to trace: all in order, if the first shows that they are cheap enough.

    Otherwise it yields the first, the last, and others at random until the sample's limit is reached.
    """
    if not total:
        return
    yield 0
    if builder.trace.work * total <= WHOLE:
        yield from takewhile(lambda _: builder.trace.work < 2 * WHOLE, range(1, total))
    elif total > 1 and builder.trace.work < WHOLE:
        yield total - 1
        others = random.Random(0).sample(range(1, total - 1), min(total - 2, SAMPLE))
        yield from takewhile(lambda _: builder.trace.work < SAMPLE, others)


def _arguments(call: Launch) -> inspect.BoundArguments:
    """Returns a launch's arguments with the types that they really had."""
    signature = inspect.signature(call.function)
    arguments = signature.bind_partial()
    for name, value in call.arguments.items():
        declared = call.types.get(name, "")
        is_constant = declared == "constexpr" or "constexpr" in str(signature.parameters[name].annotation)
        arguments.arguments[name] = value if is_constant else _argument(value, call.interpreted, declared)
    return arguments


def _argument(value: Any, interpreted: bool, annotated: str = "") -> Any:
    """Converts a launch argument to the tracer's value for it. A pointer gets a synthetic address."""
    if isinstance(value, Pointer):
        declared = tl.str_to_ty(annotated or value.type, None)
        address = ((value.storage + 1) << ADDRESS_BITS) + value.offset
        return tl.tensor(TensorHandle(np.array([address], np.uint64), declared), declared)
    if isinstance(value, Descriptor):
        shape, strides = ([_argument(size, interpreted) for size in sizes] for sizes in (value.shape, value.strides))
        block, base = [tl.constexpr(size) for size in value.block_shape], _argument(value.base, interpreted)
        made = SEMANTIC.make_tensor_descriptor(base, shape, [*strides[:-1], tl.constexpr(1)], block, value.padding)
        made.handle = made.handle._replace(rounds_to_tf32=value.rounds_to_tf32)
        return made
    if isinstance(value, tuple):
        items = [item if is_one(item) and not interpreted else _argument(item, interpreted) for item in value]
        return tuple_like(value, items)
    if not isinstance(value, int if interpreted else int | float):
        return value
    if annotated.startswith("*"):
        return SEMANTIC.cast(SEMANTIC.scalar_constant(value, tl.uint64), tl.str_to_ty(annotated, None))
    return SEMANTIC.scalar_constant(value, tl.str_to_ty(annotated or mangle_type(value), None))
