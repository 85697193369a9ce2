"""Hooks `torch.testing.assert_close` and PyTorch's `TestCase.assertEqual`, which compare through `Pair` classes."""

import re
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.testing import _comparison

from tolbot.capture.comparison import Comparison
from tolbot.capture.watcher import Watcher
from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.monkeypatch import Function, replace, require

# How torch words a difference in values. Every other failure is about shape, dtype, layout or indices.
_VALUES_DIFFER = re.compile(r"(Tensor-likes|Scalars|Quantized \S+|Sparse \w+ values) are not (close|equal|'equal')!")


def _skip_isclose_hook(pair: Any) -> AbstractContextManager[None]:
    """Returns a context that skips the `isclose` hook, which makes a small check a fifth slower.

    That hook is at the autograd key. Dispatch modes and subclasses need the key, so only plain tensors skip it.
    """
    plain = type(pair.actual) is type(pair.expected) is torch.Tensor and not torch._C._len_torch_dispatch_stack()
    return torch._C._AutoDispatchBelowAutograd() if plain else nullcontext()


def install(watcher: Watcher, stack: ExitStack) -> None:
    failure = require(_comparison, "ErrorMeta")

    def wrap(original: Function) -> Function:
        def compare(pair: Any) -> None:
            __tracebackhide__ = True
            if torch.compiler.is_dynamo_compiling() or not watcher.active:
                return original(pair)  # type: ignore[no-any-return]
            code = Tolerance(float(pair.atol), float(pair.rtol))
            comparison = Comparison(
                "assert_close", pair.actual, pair.expected, code, equal_nan=pair.equal_nan, item=pair.id
            )
            raised = []

            def decide(tolerance: Tolerance) -> bool:
                if tolerance is not code:
                    pair.atol, pair.rtol = tolerance.atol, tolerance.rtol
                try:
                    with _skip_isclose_hook(pair):
                        original(pair)
                except failure as error:
                    raised.append(error.with_traceback(None))
                    if not _VALUES_DIFFER.match(error.msg):
                        comparison.mismatch = error.msg.partition("\n")[0]
                return not raised

            if not watcher.observe(comparison, decide):
                raise raised.pop()
            return None

        return compare

    for name in ("TensorLikePair", "NumberPair"):
        replace(stack, require(_comparison, name), "compare", wrap)
