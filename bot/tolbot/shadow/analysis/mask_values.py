"""Finds the values that stand for infinity in a result, such as an attention mask of -1e4 or `finfo.min`."""

import torch

from tolbot.numerics.thresholds import HUGE_VALUE, MASK_VALUE_RATIO


def find_masks(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """Returns where both operands are huge, with a wide gap down to their other values, or None if they nowhere are.

    Data that is merely large or heavy-tailed has no such gap.
    """
    sizes = torch.minimum(first.abs().double(), second.abs().double()).nan_to_num_(0.0, 0.0)
    if not (sizes >= HUGE_VALUE).any():
        return None
    levels = sizes[sizes > 0].unique()
    least = MASK_VALUE_RATIO * levels[:-1]
    least[:1] *= MASK_VALUE_RATIO  # One value alone may be small by chance.
    above_a_gap = levels[1:][levels[1:] >= least.clamp(min=HUGE_VALUE)]
    return sizes >= above_a_gap[0] if len(above_a_gap) else None
