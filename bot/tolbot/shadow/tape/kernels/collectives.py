"""A collective as one rank sees it: a kernel whose result is a function of every rank's inputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from tolbot.shadow.tape.ops import Op, Ref, Traits
from tolbot.shadow.tape.trace import TraceOptions
from tolbot.tensors.dtypes import bits, widened

CollectiveKind = Literal["reduce", "reduce_scatter", "gather", "broadcast", "scatter", "exchange"]
REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "product": torch.prod, "max": torch.amax, "min": torch.amin}

# Older releases of torch don't let a dispatch mode read which reduction a collective uses.
UNKNOWN_REDUCTION = "untold"


@dataclass
class Collective:
    """One rank's part in one call of a collective, such as an all-reduce."""

    name: str
    kind: CollectiveKind
    # Identifies the call, and is the same on every rank that takes part.
    call_id: tuple[object, ...]
    # Its rank in the group, the group's size, and the group ranks whose values it receives.
    group_rank: int
    group_size: int
    senders: Sequence[int]
    reduction: str | None
    # Each input has a result of its own, as if it had been passed to a call of its own.
    coalesced: bool = False
    # For `PREMUL_SUM`: the number by which each sender multiplies its inputs.
    factors: Sequence[float] = ()
    trace = caveat = None

    def __post_init__(self) -> None:
        # A sum is rounded at each rank that it passes through.
        self.traits = Traits(rounds_inside=True) if self.reduction else Traits(moves=True)

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        if not self.coalesced:
            self._compute(arguments["given"], arguments["results"])
            return ()
        for result, *inputs in zip(arguments["results"], *arguments["given"], strict=True):
            self._compute([[tensor] for tensor in inputs], [result])
        return ()

    def _compute(self, inputs: Sequence[Sequence[torch.Tensor]], results: Sequence[torch.Tensor]) -> None:
        """Writes the results, given the inputs of each sender."""
        given = [torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in inputs]
        if self.factors:
            given = [flat * factor for flat, factor in zip(given, self.factors, strict=True)]
        if self.reduction:
            given = [REDUCTIONS[self.reduction](torch.stack(given), 0)]  # type: ignore[operator]
        if self.kind in ("reduce_scatter", "scatter", "exchange"):
            given = [flat.view(self.group_size, -1)[self.group_rank] for flat in given]
        for result, values in zip(results, torch.cat(given).split([r.numel() for r in results]), strict=True):
            result.copy_(values.view(result.shape))

    def infer_reduction(self, given: Sequence[Sequence[Ref]], written: Sequence[Ref]) -> bool:
        """Sets an unknown reduction to the one that gives the real result. Returns False if none does."""
        if self.reduction != UNKNOWN_REDUCTION:
            return True
        real, inputs = [widened(ref.real) for ref in written], [[widened(r.real) for r in refs] for refs in given]

        def error(reduction: str) -> float:
            results = [tensor.clone() for tensor in real]
            replace(self, reduction=reduction).in_float64({"given": inputs, "results": results}, TraceOptions())
            return _total(result - tensor for result, tensor in zip(results, real, strict=True))

        best = min(REDUCTIONS, key=error)
        rounding = self.group_size * 2.0 ** -min(bits(ref.dtype) for ref in written) * _total(real)
        if error(best) <= rounding:
            self.reduction = best
        return self.reduction == best

    def inner_ulps(self, op: Op, output: Ref) -> float:
        return math.sqrt(self.group_size * (2 if self.factors else 1))


def _total(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float(tensor.abs().nan_to_num(0, 0, 0).sum()) for tensor in tensors)
