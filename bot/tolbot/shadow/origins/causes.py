"""Finds which of a step's non-finite input elements make one element of its result non-finite."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import torch

# Evaluates a step on flat inputs, and returns the one element of its result that is being followed.
Run = Callable[[Sequence[torch.Tensor]], float]
# The position of an input, and an index into it.
Element = tuple[int, int]
# Stands in for a non-finite value. It is in the domain of nearly every function.
_HARMLESS = 0.5


def causes(run: Run, inputs: Sequence[torch.Tensor], near: float) -> list[Element]:
    """Returns input elements without which the result would not be the NaN or the infinity that it is.

    It reruns the step with some of the non-finite inputs made finite. A NaN that suffices is the only cause. With no
    cause, the step makes the value itself. `near` is how far along each input to start looking, from 0 to 1.
    """
    suspect = [position for position, flat in enumerate(inputs) if not flat.isfinite().all()]
    if not suspect or math.isfinite(goal := run(inputs)):
        return []

    def recurs(values: Sequence[torch.Tensor]) -> bool:
        return repr(run(values)) == repr(goal)

    def made_finite(*infinities: float) -> list[torch.Tensor]:
        return [flat.nan_to_num(_HARMLESS, *infinities) if i in suspect else flat for i, flat in enumerate(inputs)]

    def search(others: list[torch.Tensor], is_candidate: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[Element]:
        for position in suspect:

            def with_restored(indices: torch.Tensor, position: int = position) -> bool:
                flat = finite[position].index_put((indices,), inputs[position][indices])
                return recurs([*others[:position], flat, *others[position + 1 :]])

            indices = is_candidate(inputs[position]).nonzero().view(-1)
            indices = indices.roll(-int(torch.searchsorted(indices, round(near * len(inputs[position])))))
            if len(indices) and (others is finite or not with_restored(indices[:0])):
                yield from ((position, index) for index in _last_needed(with_restored, indices))

    finite = made_finite(_HARMLESS, _HARMLESS)
    if recurs(finite):
        return []
    if nan := next(search(finite, torch.isnan), None):
        return [nan]
    # Infinities of one input may suffice, as in `inf + 1`, or need those of another, as in `inf - inf`.
    found = list(search(finite, torch.isinf)) or list(search(made_finite(math.inf, -math.inf), torch.isinf))
    # A maximum that ignores NaN lets a running maximum's `-inf` through.
    return found or list(search(list(inputs), torch.isnan))


def _last_needed(suffice: Callable[[torch.Tensor], bool], indices: torch.Tensor) -> list[int]:
    """Returns the last index of the shortest prefix of `indices` that suffices, or nothing if none does."""
    if suffice(indices[:1]):
        return [int(indices[0])]
    if not suffice(indices):
        return []
    return [int(indices[bisect_left(range(len(indices)), True, key=lambda last: suffice(indices[: last + 1]))])]
