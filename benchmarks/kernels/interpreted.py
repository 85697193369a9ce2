"""The suite's conftest. It gives Triton's interpreter what these libraries take for granted on a GPU."""

import builtins
import contextlib
import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


@triton.jit
def rsqrt(x):
    return tl.rsqrt(x)


@triton.jit
def tanh(x):
    return (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(x.dtype)


def as_compiled(value, convert=interpreter._implicit_cvt):
    """A compiled kernel gets a float as a tensor."""
    return interpreter.interpreter_semantic.to_tensor(value) if isinstance(value, float) else convert(value)


class Counter(int):
    """Compiled, a loop counts in tensors."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


interpreter.range = lambda *bounds: [Counter(number) for number in builtins.range(*bounds)]
libdevice.rsqrt, libdevice.tanh = rsqrt, tanh
interpreter._implicit_cvt = as_compiled
# With nothing to time, the first configuration wins.
Autotuner._bench = lambda *_, **__: [0.0] * 3
torch.cpu.device = lambda *_: contextlib.nullcontext()
