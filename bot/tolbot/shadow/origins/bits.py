"""Finds the first step whose bits differ between two taped replays of a test."""

import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tolbot.model.suspects import Suspect
from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.analysis.op_names import OpNames, operator_at_place, place_of
from tolbot.shadow.tape.ops import Kind, Line, Op, Ref, Version, ancestors, in_order, map_arguments
from tolbot.tensors.chunks import digest

EVIDENCE = "first-different-bits"


class Fingerprint(NamedTuple):
    """What is kept of one operator, to compare with its counterpart in another replay."""

    call: tuple[str, Line | None]
    numbers: str
    bits: list[str]


class Fingerprints(NamedTuple):
    """The hashes of a check's operands in one replay, and the fingerprints of the operators behind them."""

    operands: list[str]
    steps: list[Fingerprint]


class BitComparison:
    """Compares the operators behind a check with those of an earlier replay."""

    def __init__(self, operands: Sequence[Ref], fingerprint: Callable[[Op], Fingerprint]) -> None:
        self._results = [ref.version for ref in operands if ref.version]
        self._ops = in_order(ancestors(self._results))
        self.fingerprints = Fingerprints([digest(ref.real) for ref in operands], list(map(fingerprint, self._ops)))

    def suspects(self, earlier: Fingerprints, names: OpNames) -> list[Suspect] | None:
        """Returns the first step whose difference reaches an operand, or None if the replays ran other operators."""
        if earlier.operands == self.fingerprints.operands:
            return []
        pairs, same = dict[Op, tuple[Fingerprint, Fingerprint]](), set[Version]()
        for op, now, then in zip(self._ops, self.fingerprints.steps, earlier.steps, strict=False):
            if now.call != then.call:
                break
            pairs[op] = now, then
            outputs = zip_longest(op.output_versions, now.bits, then.bits)
            same.update(version for version, one, other in outputs if one == other)
        reached = {version.op for version in self._results if version not in same}
        for op in reversed(self._ops):
            reached.update(read.op for read in op.reads if op in reached and read not in same)
        differing = in_order(reached)
        if not differing or (op := differing[0]) not in pairs:
            return None
        now, then = pairs[op]
        name, first = operator_at_place(op), "is the first step whose bits differ between two replays"
        if op.kind is Kind.DATA and op.code is None:
            op = next((reader for reader in differing if any(read.op is op for read in reader.reads)), op)
            text = f"{operator_at_place(op)} reads data that outlives the test, and differs between two replays."
        elif op.code is None:
            text = "The first bits that differ between two replays come from an unseen write to the tensor at {place}."
        elif op.kernel is None:
            text = "The data that enters torch at {place} is the first to differ between two replays."
        elif now.numbers != then.numbers:
            text = f"{name} {first}, and the Python numbers that it is given differ too."
        elif op.kind is Kind.DATA:
            text = f"{name} {first}: it draws other random numbers."
        else:
            text = f"{name} {first}, though the tensors that it is given are the same."
        line = place_of(op)
        return [names.suspect(op, line, EVIDENCE, text)] if line else []


def fingerprint_of(op: Op, deadline: float) -> Fingerprint:
    if time.monotonic() > deadline:
        raise OutOfTimeError
    numbers = map_arguments(lambda _, value: value if isinstance(value, int | float | complex) else None, op.arguments)
    # Uninitialised integers differ by chance, and are nearly always overwritten.
    versions = () if op.kind is Kind.EMPTY else op.output_versions
    return Fingerprint((op.name, op.place), repr(numbers), [digest(version.real) for version in versions])
