import math

import torch

from tolbot.devices.tf32 import truncate


def test_any_normal_number_keeps_ten_bits_and_moves_toward_zero():
    bits = torch.randint(-(2**31), 2**31, (2000,), generator=torch.Generator().manual_seed(0)).int()
    values = bits.view(torch.float32)
    values = values[values.isfinite() & (values.abs() >= torch.finfo().tiny)]

    parts = map(math.frexp, values.tolist())
    assert truncate(values).tolist() == [math.ldexp(math.trunc(m * 2**11), exponent - 11) for m, exponent in parts]


def test_infinities_zeros_and_every_nan_stay_what_they_are():
    low_payload_nan = torch.tensor([0x7F800001], dtype=torch.int32).view(torch.float32)

    truncated = truncate(torch.cat([torch.tensor([math.inf, -math.inf, -0.0, math.nan]), low_payload_nan]))

    assert str(truncated.tolist()) == "[inf, -inf, -0.0, nan, nan]"


def test_the_input_is_untouched_and_its_layout_kept():
    matrix = torch.full((3, 5), 1 + 2**-11, requires_grad=True).T

    result = truncate(matrix)

    assert (result.stride(), result.unique().tolist(), matrix.min().item()) == (matrix.stride(), [1.0], 1 + 2**-11)


def test_a_lazily_negated_scalar():
    assert truncate(torch.tensor(1j * (3 + 2**-12)).conj().imag).item() == -3


def test_other_dtypes_pass_through():
    wide = torch.tensor([1 + 2**-20], dtype=torch.float64)

    assert truncate(wide) is wide
