"""A collective as one rank sees it: a kernel whose result is a function of every rank's inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from tolbot.shadow.tape.ops import Op, Ref, Traits
from tolbot.shadow.tape.trace import TraceOptions
from tolbot.tensors.dtypes import widened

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
    trace = caveat = None

    def __post_init__(self) -> None:
        # A sum is rounded at each rank that it passes through.
        self.traits = Traits(rounds_inside=True) if self.reduction else Traits(moves=True)

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        given = [torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in arguments["given"]]
        if self.reduction:
            given = [REDUCTIONS[self.reduction](torch.stack(given), 0)]  # type: ignore[operator]
        if self.kind in ("reduce_scatter", "scatter", "exchange"):
            given = [flat.view(self.group_size, -1)[self.group_rank] for flat in given]
        results = arguments["results"]
        for result, values in zip(results, torch.cat(given).split([r.numel() for r in results]), strict=True):
            result.copy_(values.view(result.shape))
        return ()

    def infer_reduction(self, given: Sequence[Sequence[Ref]], written: Sequence[Ref]) -> None:
        """Sets an unknown reduction to the one that comes closest to the real result."""

        def error(reduction: str) -> float:
            values: dict[str, Any] = {
                "given": [[widened(r.real) for r in refs] for refs in given],
                "results": [widened(r.real) for r in written],
            }
            replace(self, reduction=reduction).in_float64(values, TraceOptions())
            pairs = zip(values["results"], written, strict=True)
            return sum(float((result - widened(ref.real)).abs().nan_to_num().sum()) for result, ref in pairs)

        if self.reduction == UNKNOWN_REDUCTION:
            self.reduction = min(REDUCTIONS, key=error)

    def inner_ulps(self, op: Op, output: Ref) -> float:
        return math.sqrt(self.group_size)
