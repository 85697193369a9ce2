"""The kernel for values that were exported from torch and imported again, rearranged but not changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tolbot.shadow.tape.ops import Op, Ref, Traits
from tolbot.shadow.tape.trace import TraceOptions


class Selection(NamedTuple):
    """Elements of some tensors, by their flat index in the concatenation. A complex number counts as two elements."""

    sources: list[Ref]
    indices: torch.Tensor

    def same_elements_as(self, other: "Selection") -> bool:
        """Returns whether both select the same elements of the same sources."""
        mine, theirs = ([(ref.version, ref.geometry) for ref in selection.sources] for selection in (self, other))
        return mine == theirs and torch.equal(self.indices, other.indices)

    def merged(self) -> "Selection":
        """Returns the same selection from one source if all are scalars in one storage, as a loop over it gives."""
        first = self.sources[0]
        same_storage = all(ref.version is first.version and not (ref.size or ref.negative) for ref in self.sources)
        if len(self.sources) == 1 or not same_storage or not first.version or first.dtype.is_complex:
            return self
        whole = replace(first, size=(first.version.length,), stride=(1,), offset=0)
        return Selection([whole], torch.tensor([ref.offset for ref in self.sources], device="cpu")[self.indices])

    def take(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the selected elements, flat, where `tensors` hold the sources' values."""
        reals = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
        return torch.cat([real.reshape(-1) for real in reals])[self.indices]


@dataclass
class Gather:
    """A kernel that copies a selection of elements from their origin on the tape."""

    selection: Selection
    # The same values gathered from a second origin, if one matches equally well.
    other_origin: Ref | None = None
    name = "a copy outside torch"
    traits = Traits(moves=True)
    trace = caveat = None

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        return [self.selection.take(arguments["sources"])]

    def inner_ulps(self, op: Op, output: Ref) -> float:
        return 1.0
