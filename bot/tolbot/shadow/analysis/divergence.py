"""Finds the first operator at which two sides that share a structure stop agreeing in float64."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

import torch

from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import Buffers
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.same_model import run_same_model
from tolbot.shadow.tape.ops import Op, Version, ancestors

# A tensor's element count, and the sums of its magnitudes and of their squares. Reordering elements changes none.
_Signature = tuple[int, float, float]
# How much float64's own rounding may change those sums: in general, and where both sides run the same model.
_FLOAT64_RTOLS = 1e-11, 1e-13
# Sides are built alike if they have this share of their operators in common.
_MIN_SHARED_OPS = 0.7


def first_divergent_op(evidence: Evidence, index: int) -> Op | None:
    """Returns this side's first operator whose float64 result the other side lacks. None if that would be a guess."""
    signatures = _signatures(evidence)
    mine, theirs = ([op for op in evidence.ops[i] if evidence.interpreter.computes(op)] for i in (index, 1 - index))
    others = evidence.sides[1 - index].ops
    scale, same_model = evidence.result_rms(index), run_same_model(evidence)
    rtol = max(4 * evidence.expected_float64_gap.rms / (scale or 1), _FLOAT64_RTOLS[same_model])
    known = _SignatureIndex([found for version, found in signatures.items() if version.op in others], rtol)
    if same_model and (first := _first_to_differ(mine, theirs, signatures, known)):
        return first
    agreed = [
        op
        for op in mine
        if any(known.has(signatures[ref.version]) for ref in op.outputs[:1] if ref.version in signatures)
    ]
    settled = ancestors(ref.version for op in agreed if op.is_arithmetic and op.reads for ref in op.outputs)
    diverging = [
        op for op in mine if op not in settled and op.is_arithmetic and op.reads and any(r.inexact for r in op.outputs)
    ]
    if not diverging:
        return None
    # A differing weight is reported where it is used.
    first = next((op for op in diverging if not op.weight or op.modules), diverging[0])
    # Report it only if both sides continue from an equal value that each computed, or run mostly the same operators.
    if _reads_equal_value(
        [version for version in first.reads if version.op in settled and version.op in mine], theirs, signatures, known
    ):
        return first
    names = [Counter(op.name for op in ops if op.is_arithmetic) for ops in (mine, theirs)]
    alike = (names[0] & names[1]).total() >= _MIN_SHARED_OPS * max(counts.total() for counts in names)
    counterparts = [op for op in theirs if op.name == first.name]
    return first if alike and _reads_equal_value(first.reads, counterparts, signatures, known) else None


class _SignatureIndex:
    """The other side's tensor signatures, indexed for look-up within a relative tolerance."""

    def __init__(self, signatures: list[_Signature], rtol: float) -> None:
        self._rtol = rtol
        self._by_count: dict[int, list[_Signature]] = defaultdict(list)
        for found in sorted(signatures):
            self._by_count[found[0]].append(found)

    def has(self, wanted: _Signature) -> bool:
        count, size, _ = wanted
        same = self._by_count[count]
        near = same[
            bisect_left(same, (count, size * (1 - self._rtol))) : bisect_right(
                same, (count, size * (1 + self._rtol), torch.inf)
            )
        ]
        return size > 0 and any(self.alike(wanted, other) for other in near)

    def alike(self, first: _Signature, second: _Signature) -> bool:
        return all(abs(a - b) <= 2 * self._rtol * a for a, b in zip(first, second, strict=True))


def _first_to_differ(
    mine: list[Op], theirs: list[Op], signatures: dict[Version, _Signature], known: _SignatureIndex
) -> Op | None:
    """Finds the first operator for which the same source line gives the other side another result from equal inputs.

    This catches a divergence that a later normalization undoes.
    """
    on_line: dict[object, list[Op]] = defaultdict(list)
    for op in theirs:
        on_line[op.code, op.line, op.name].append(op)
    for op in mine:
        made = next((signatures[ref.version] for ref in op.outputs[:1] if ref.version in signatures), None)
        if op.modules and op.is_arithmetic and made and made[1] and not known.has(made):
            same = [
                [signatures[v] for v in other.reads if v in signatures] for other in on_line[op.code, op.line, op.name]
            ]
            given = [signatures[version] for version in op.reads if version in signatures]
            alike = any(len(read) == len(given) and all(map(known.alike, given, read)) for read in same)
            return op if alike else None
    return None


def _reads_equal_value(
    values: list[Version], ops: list[Op], signatures: dict[Version, _Signature], known: _SignatureIndex
) -> bool:
    """Returns whether one of these operators reads a value that equals one of these."""
    given = [signatures[version] for version in values if version in signatures]
    return any(
        known.alike(signature, signatures[v]) for op in ops for v in op.reads if v in signatures for signature in given
    )


def _signatures(evidence: Evidence) -> dict[Version, _Signature]:
    """Runs both sides in float64, and returns the signature of every floating-point version."""
    signatures: dict[Version, _Signature] = {}

    def note(op: Op, made: Buffers) -> None:
        for version, flat in made.items():
            if flat.is_floating_point():
                sizes = flat.abs().nan_to_num_(0.0, 0.0, 0.0).clamp_(max=1e4)  # A mask's value would drown the rest.
                signatures[version] = len(flat), float(sizes.sum()), float(sizes.dot(sizes))

    evidence.run(RoundingConfig("twin"), note)
    return signatures
