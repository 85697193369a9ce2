"""Summarises the stored values that checks compare with, so that a later run can tell whether they moved."""

import ast
import hashlib
import os
import sys
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch

from tolbot.capture.sites.differences import scope_of
from tolbot.capture.sites.locate import Site
from tolbot.capture.sites.norms import norm_of
from tolbot.capture.sites.stored_operands import StoredOperands, context_along, loads_in, operands_of, values_of
from tolbot.capture.sites.syntax import ancestors, definition_of, enclosing_function
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.model.stored_values import SAMPLE_SIZE, SUMS, StoredValues
from tolbot.tensors.chunks import digest, iter_chunks, random_signs
from tolbot.tensors.conversion import as_dense, is_numeric
from tolbot.tensors.internals.modes import unobserved

# A loop is kept off the fast path for up to this many calls. Later calls are left out of the summary.
_MAX_CALLS = 1024
_LOADERS = "torch", "numpy", "json", "safetensors"
_BATCH_ELEMENTS = 1 << 16


class _Operand(NamedTuple):
    """The stored operand of a site: 0 for the actual one and 1 for the expected one, and its source."""

    side: int
    node: ast.expr
    # The position in `Site.functions` of the function that holds `node`.
    depth: int
    # It is loaded from a file that the test wrote, perhaps from a computed reference, which may move freely.
    is_temporary: bool


# By the id of a site's `calls`, which the entry keeps alive. Hashing code objects would cost more than a small check.
_operands: dict[int, tuple[object, _Operand | None]] = {}


def stored_operand(outcome: Outcome) -> _Operand | None:
    """Returns the operand that the source shows to be stored, if one is. Call it while the comparison is running."""
    if id(calls := outcome.site.calls) not in _operands:
        _operands[id(calls)] = calls, None
        with suppress(Exception):  # Source that can't be followed must not fail the test.
            _operands[id(calls)] = calls, _find(outcome)
    return _operands[id(calls)][1]


class StoredSummaries:
    """A listener that summarises each check's stored values, over the calls of a loop too."""

    def __init__(self) -> None:
        self._summaries: dict[CheckKey, Summary] = {}

    def __call__(self, outcome: Outcome) -> None:
        if not (operand := stored_operand(outcome)) or operand.is_temporary:
            return
        summary = self._summaries.setdefault(outcome.key, Summary(_power(outcome)))
        # A literal in the comparison itself is the same in every call.
        if summary.calls < (1 if isinstance(operand.node, ast.Constant) else _MAX_CALLS):
            outcome.loop = None
            summary.calls += 1
            with unobserved(), suppress(Exception):  # An operand that can't be read must not fail the test.
                summary.add(_value(operand, outcome))

    def of(self, key: CheckKey) -> StoredValues | None:
        with unobserved():
            return self._summaries[key].finished() if key in self._summaries else None


class Summary:
    """The running summary of one check's stored values."""

    def __init__(self, power: float) -> None:
        self.calls, self._power = 0, power
        self._pending: list[torch.Tensor] = []
        self._waiting = self._count = 0
        self._sample: list[float] = []
        self._sums: list[float] = []
        self._largest, self._hash = 0.0, hashlib.sha256()

    def add(self, values: torch.Tensor) -> None:
        for _, (chunk,) in iter_chunks(torch.view_as_real(values.resolve_conj()) if values.is_complex() else values):
            self._pending.append(chunk.to("cpu", torch.float64, copy=True))
            self._waiting += len(chunk)
            if self._waiting >= _BATCH_ELEMENTS:
                self._flush()

    def finished(self) -> StoredValues | None:
        self._flush()
        sample = [self._sample[i] for i in _evenly(len(self._sample))]
        hashed = self._hash.hexdigest()[:16]
        return StoredValues(self._count, hashed, sample, self._largest, self._sums, self._power) if sample else None

    def _flush(self) -> None:
        if not self._pending:
            return
        values = torch.cat(self._pending)
        self._pending, self._waiting = [], 0
        finite = values.nan_to_num(0.0, 0.0, 0.0).clamp_(-1e290, 1e290)
        positions = torch.arange(self._count, self._count + len(values), device="cpu")
        self._count += len(values)
        self._sample += values[_evenly(len(values))].nan_to_num(1e300, 1e299, -1e299).tolist()
        self._largest = max(self._largest, float(finite.abs().max()))
        self._hash.update(digest(values).encode())
        if self._count > SAMPLE_SIZE:
            sums = finite.new_tensor(self._sums or [0.0] * SUMS)
            self._sums = sums.index_add_(0, positions % SUMS, finite * random_signs(positions)).tolist()


def _evenly(count: int) -> list[int]:
    """Returns up to `SAMPLE_SIZE` indices, evenly spread from the first to the last."""
    return sorted({(count - 1) * step // (SAMPLE_SIZE - 1) for step in range(SAMPLE_SIZE)}) if count else []


def _power(outcome: Outcome) -> float:
    """Returns the power of the difference that a bound limits: 2 for a squared error."""
    first = next(filter(None, outcome.comparison.bound.subtractions), None) if outcome.comparison.bound else None
    norm = first and norm_of(first)
    return norm.power if norm and 0.1 <= norm.power <= 16 else 1.0


def frames_of(site: Site) -> list[FrameType]:
    """Returns the running frame of each function in `site.functions`."""
    stack = (frame for frame, _ in walk_stack(sys._getframe()))
    return [frame for code in site.functions if (frame := next((f for f in stack if f.f_code is code), None))]


def _find(outcome: Outcome) -> _Operand | None:
    comparison, site = outcome.comparison, outcome.site
    operands = list(comparison.claim.operands or ()) if comparison.claim else operands_of(site.node)
    frames = frames_of(site)
    if len(operands) != 2 or not frames or (comparison.sides and not comparison.claim):
        return None
    definitions = [definition_of(frame.f_code) for frame in frames]
    for side in (1, 0):
        node = operands[side != comparison.swapped]
        depth = definitions.index(own) if (own := enclosing_function(node)) in definitions else 0
        follower = StoredOperands(site.code_kinds, operands[side == comparison.swapped])
        if follower.is_stored(node, context_along(frames[depth:])):
            return _Operand(side, node, depth, follower.loads_a_temporary_file)
    return None


def _value(operand: _Operand, outcome: Outcome) -> torch.Tensor:
    """Returns the operand's values. A bound holds only its error, so there the operand's source is evaluated again."""
    comparison, node = outcome.comparison, operand.node
    if not comparison.claim:
        return as_dense((comparison.actual, comparison.expected)[operand.side])
    if isinstance(node, ast.Name) and any(hasattr(outer, "generators") for outer, _ in ancestors(node)):
        node = next(iter(values_of(node)), node)
    scope = scope_of(frames_of(outcome.site)[operand.depth])
    names = {part.id: scope(part.id) for part in ast.walk(node) if isinstance(part, ast.Name)}

    def evaluate(part: ast.expr) -> Any:
        known = {name: value for name, value in names.items() if value is not None}
        return eval(compile(ast.Expression(part), "<stored operand>", "eval"), known)

    # Loading from a path can be repeated. Reading on in an open file can't.
    def is_repeatable(load: ast.Call) -> bool:
        library = evaluate(load.func).__module__.partition(".")[0]
        return library in _LOADERS and isinstance(evaluate(load.args[0]), str | os.PathLike)

    if (loads := loads_in(node)) is None or not all(map(is_repeatable, loads)):
        raise ValueError("evaluating the operand again may have side effects")
    value = evaluate(node)
    return as_dense(value) if is_numeric(value) else torch.tensor(value, dtype=torch.float64, device="cpu")
