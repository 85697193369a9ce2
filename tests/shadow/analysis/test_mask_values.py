"""Which values stand for infinity."""

import math

import pytest
import torch

from tolbot.shadow.analysis.mask_values import find_masks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("values", "masks"),
    [
        pytest.param([0.5, 2.0, -1e4, -1e30], [2, 3], id="two kinds of mask"),
        pytest.param([0.5, -1e30], [1], id="one other value"),
        pytest.param([0.5, 2.0, math.nan, math.inf], None, id="only values that are not finite"),
        pytest.param([0.0, -1e9], None, id="the mask itself"),
        pytest.param([0.001, 0.002, 500.0], None, id="a gap among small values"),
        pytest.param([0.1, 5.0, 300.0, 2e4, 1e6], None, id="a heavy tail"),
        pytest.param([900.0, 2e5, 1e6], None, id="large data with one small value"),
    ],
)
def test_masks(values, masks):
    found = find_masks(torch.tensor(values), torch.tensor(values))
    assert (None if found is None else found.nonzero().flatten().tolist()) == masks


def test_a_value_that_is_huge_on_one_side_is_no_mask():
    assert find_masks(torch.tensor([0.5, 2.0, -1e9]), torch.tensor([0.5, 2.0, 3.0])) is None
