"""Exported values are found again by their elements, and a coincidence is not taken for an origin."""

import random

import pytest
import torch

from tolbot.shadow.tape.exported_values import ExportedValues
from tolbot.shadow.tape.ops import Kind, Op, Version
from tolbot.shadow.tape.storages import ref_to
from tolbot.shadow.tape.view_search import bits_of, views_of

pytestmark = pytest.mark.quick


def exported_from(*tensors):
    exported = ExportedValues()
    for tensor in tensors:
        exported.add(ref_to(tensor, Version.of(Op(0, Kind.DATA, "data"), tensor.reshape(-1))), None)
    return exported


def sources_of(exported, values):
    return [[exported.refs.index(ref) for ref in origin.sources] for origin in exported.origins(values)]


@pytest.mark.parametrize("seed", range(40))
def test_any_view_is_found_at_its_own_elements(seed):
    rng = random.Random(seed)
    shape = [rng.randint(4, 9) for _ in range(rng.randint(2, 4))]
    source = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(torch.bfloat16)
    indices = torch.arange(source.numel()).view(shape)
    indices = indices[tuple(slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in shape)]
    indices = indices.permute(rng.sample(range(len(shape)), len(shape))).reshape(-1)
    (found,) = views_of(bits_of(source), bits_of(source.reshape(-1)[indices]))
    assert torch.equal(found, indices)


def test_one_changed_bit_or_another_order_is_no_origin():
    torch.manual_seed(0)
    result = torch.randn(8, 16).half()
    changed = result.clone()
    changed.view(torch.int16)[-1, -1] ^= 1
    exported = exported_from(result)
    assert sources_of(exported, result.double()) == [[0]]
    assert sources_of(exported, changed) == sources_of(exported, result.reshape(-1).sort().values) == []


def test_a_narrow_number_in_a_large_tensor_is_taken_for_a_coincidence():
    torch.manual_seed(0)
    result = torch.randn(4096)
    assert sources_of(exported_from(result), result[7].double()) == [[0]]
    assert sources_of(exported_from(result.bfloat16()), result[7].bfloat16().double()) == []


def test_a_round_value_is_taken_for_a_literal():
    assert sources_of(exported_from(torch.ones(3)), torch.ones(3)) == []


def test_a_loop_settles_which_of_two_equal_numbers_is_meant():
    torch.manual_seed(0)
    new, old = torch.randn(2, 4)
    old[0] = new[0]
    exported = exported_from(*(loss.clone() for loss in (*new, *old)))
    assert (sources_of(exported, new), sources_of(exported, old)) == ([[0, 1, 2, 3]], [[4, 5, 6, 7]])
