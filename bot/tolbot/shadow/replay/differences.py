"""Finds, behind a hand-written bound, the two tensors whose difference it measures."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import Outcome
from tolbot.shadow.tape.ops import Op, Ref, ancestors
from tolbot.shadow.tape.recording import Recording
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.internals.modes import unobserved

# What turns a difference into one figure. Each is followed through its first operand.
_SUMMARIES = re.compile(r"abs|a?max|mean|median|sum|pow|sqrt|div|mul|(linalg_vector_)?norm|_to_copy|clone")


def unfold(outcome: Outcome, recording: Recording, origins: Origins) -> Outcome:
    """The shadow can then judge each side, and an opaque kernel. Any other outcome is returned as it is."""
    comparison = outcome.comparison
    if not comparison.bound or outcome.passed or recording.trouble:
        return outcome
    with unobserved():
        error = comparison.actual
        if isinstance(error, torch.Tensor):
            ref = recording.storages.read(error) if is_plain(error) else None
        else:
            ref = recording.numbers.get(error) if isinstance(error, float) else None
    difference = _difference(ref, origins)
    return of_operands(outcome, difference, recording) if difference else outcome


def rivals(unfolded: Outcome, recording: Recording, origins: Origins) -> Iterator[tuple[Op, Outcome]]:
    """The test's other differences. Python's `max` may have joined them under the same bound, and leaves no record."""
    operands = unfolded.comparison.actual, unfolded.comparison.expected
    own = [recording.storages.version(operand) for operand in operands if isinstance(operand, torch.Tensor)]
    behind = ancestors(own)
    figures = (ref for op in list(recording.storages.ops) for ref in op.outputs if not ref.size)
    for op in dict.fromkeys(filter(None, (_difference(ref, origins) for ref in figures))):
        if op not in behind and [ref.version for ref in op.inputs] != own:
            yield op, of_operands(unfolded, op, recording)


def of_operands(outcome: Outcome, difference: Op, recording: Recording) -> Outcome:
    with unobserved():
        actual, expected = (_tensor(side, recording) for side in difference.inputs)
    site = replace(outcome.site, sides=outcome.site.operands)
    return replace(outcome, site=site, comparison=replace(outcome.comparison, actual=actual, expected=expected))


def _difference(ref: Ref | None, origins: Origins) -> Op | None:
    while ref and ref.version:
        op = ref.version.op
        if not op.code or not origins.is_test_file(op.code.co_filename):
            return None
        operands = op.inputs
        if op.name in ("sub", "dist", "mse_loss"):
            plain = len(operands) == 2 and op.arguments.get("alpha", 1) == 1 and not op.written
            return op if plain and all(side.inexact for side in operands) else None
        ref = operands[0] if _SUMMARIES.fullmatch(op.name) and operands and not op.written else None
    return None


def _tensor(ref: Ref, recording: Recording) -> torch.Tensor:
    """A tensor that the record knows as this very value."""
    assert ref.version
    tensor = ref.view(ref.version.real.clone())
    recording.storages.alias(tensor, ref.version)
    return tensor
