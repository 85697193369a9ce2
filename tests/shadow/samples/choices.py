"""Checks on tokens, indices and codes. Each function's name starts with the cause that it must get."""

import unittest

import numpy as np
import torch

BF16 = torch.bfloat16


def head(dtype=torch.float32, rows=96, bias=0.0):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(rows, 32, generator=generator), torch.randn(32, 400, generator=generator) / 6
    logits = (x.to(dtype) @ w.to(dtype) + 30).float()
    return logits + bias * torch.arange(400).cos() if bias else logits


class Model(torch.nn.Module):
    """A recurrent language model whose logits often lie within a bfloat16 ulp of each other."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.tokens, self.positions = torch.nn.Embedding(60, 16), torch.nn.Embedding(40, 16)
        self.mix, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 60)

    def forward(self, tokens, shift=0):
        positions = torch.arange(tokens.shape[-1]) + shift
        state = (self.tokens(tokens) * self.positions(positions)).mean(-2)
        return self.head(self.mix(state * 3).tanh()) + 12


PROMPTS = [[3, 1, 4], [1, 5, 9], [2, 6, 5], [35, 8, 9]]


@torch.no_grad()
def generate(model, steps=8, shift=0, end=None):
    tokens = torch.tensor(PROMPTS)
    unfinished = torch.ones(len(tokens), dtype=torch.int64)
    for _ in range(steps):
        chosen = model(tokens, shift).argmax(-1) * unfinished + 59 * (1 - unfinished)
        tokens = torch.cat([tokens, chosen[:, None]], 1)
        unfinished = unfinished & (chosen != end)
    return tokens


@torch.no_grad()
def generate_in_python(model, prompt, shift=0, stop=(), padding=()):
    tokens = list(prompt)
    while len(tokens) < 11 and tokens[-1] not in stop:
        tokens.append(int(model(torch.tensor([*tokens, *padding])[: len(tokens)], shift).argmax()))
    return tokens


@torch.no_grad()
def generate_with_a_cache(model, prompt, shift=0):
    tokens, states = list(prompt), []
    for at in range(10):
        states.append(model.tokens.weight[tokens[at]] * model.positions.weight[at + shift * (at > 4)])
        if at == len(tokens) - 1:
            tokens.append(int((model.head(model.mix(torch.stack(states).mean(0) * 3).tanh()) + 12).argmax()))
    return tokens


def models():
    return Model().to(BF16), Model()


def scaled(dtype, levels=127):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    return x / (x.abs().amax(-1, keepdim=True) / levels)


def packed(dtype):
    codes = (scaled(dtype, 7).round() + 8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def argmax_in_chunks(logits, size=200):
    best, where = logits.view(-1, 2, 200).max(-1)
    chunk = best.argmax(-1, keepdim=True)
    return (where.gather(1, chunk) + chunk * size)[:, 0]


def tie_of_tensors():
    assert torch.equal(head(BF16).argmax(-1), head().argmax(-1))


def tie_by_assert_close_of_max_and_topk():
    torch.testing.assert_close(head(BF16).max(-1).indices, head().topk(3).indices[:, 0])


def tie_of_a_mask():
    assert (head(BF16).argmax(-1) == head().argmax(-1)).all()


def tie_of_arrays():
    np.testing.assert_array_equal(head(BF16).argmax(-1).numpy()[4:], head().argmax(-1).numpy()[4:])


def tie_of_a_mask_of_arrays():
    assert np.all(head(BF16).argmax(-1).numpy() == head().argmax(-1).numpy())


def tie_by_array_equal():
    assert np.array_equal(head(BF16).argmax(-1).numpy(), head().argmax(-1).numpy())


def tie_by_the_eq_method():
    assert head(BF16).argmax(-1).eq(head().argmax(-1)).all()


def tie_of_a_buffer_filled_in_parts():
    out = torch.zeros(96, dtype=torch.int32)
    for start in range(0, 96, 32):
        out[start : start + 32] = head(BF16)[start : start + 32].argmax(-1)
    unittest.TestCase().assertTrue(torch.all(out == head().argmax(-1)))


def tie_of_lists_through_numpy():
    assert head(BF16).argmax(-1).numpy().tolist() == head().argmax(-1).numpy().tolist()


def tie_of_nested_lists_of_the_top_k():
    assert head(BF16).topk(4).indices.tolist() == head().topk(4).indices.tolist()


def tie_of_sorted_sets():
    out, ref = (logits.topk(4).indices.sort().values for logits in (head(BF16), head()))
    assert torch.equal(out, ref)


def tie_of_a_sort_in_either_direction():
    assert torch.equal(head(BF16).argsort(-1)[:, -3:].flip(-1), head().argsort(-1, descending=True)[:, :3])


def tie_along_the_first_dimension():
    assert torch.equal(head(BF16).T.argmin(0), head().argmin(1, keepdim=True)[:, 0])


def tie_of_a_softmax_against_logits():
    assert torch.equal((head(BF16) / 0.7).softmax(-1).argmax(-1), head().argmax(-1))


def tie_of_one_tensor_rounded():
    logits = head()
    assert torch.equal(logits.to(BF16).argmax(-1), logits.argmax(-1))


def tie_through_a_table_and_an_offset():
    table = torch.arange(400).flip(0) * 3
    assert torch.equal(table[head(BF16).argmax(-1)] + 7, (table + 7).gather(0, head().argmax(-1)))


def tie_with_masks_of_each_dtype():
    banned = torch.arange(400) % 2 == 0
    out, ref = (head(d).masked_fill(banned, torch.finfo(d).min).argmax(-1) for d in (BF16, torch.float32))
    assert torch.equal(out, ref)


def tie_of_single_numbers():
    for out, ref in zip(head(BF16, 24), head(rows=24), strict=True):
        assert out.argmax().item() == ref.argmax().item()


def tie_by_unittest():
    unittest.TestCase().assertEqual(tuple(head(BF16).argmax(-1).tolist()), tuple(head().argmax(-1).tolist()))


def tie_in_a_batch_of_generations():
    out, ref = (generate(model, end=7) for model in models())
    assert out.tolist() == ref.tolist()


def tie_in_generations_through_python():
    out, ref = ([generate_in_python(model, prompt) for prompt in PROMPTS] for model in models())
    unittest.TestCase().assertListEqual(out, ref)


def tie_in_generations_with_and_without_a_cache():
    narrow, wide = models()
    assert generate_with_a_cache(narrow, PROMPTS[0]) == generate_in_python(wide, PROMPTS[0])


def tie_in_generations_a_token_at_a_time():
    out, ref = ([generate_in_python(model, prompt) for prompt in PROMPTS] for model in models())
    for tokens, wanted in zip(out, ref, strict=True):
        assert all(a == b for a, b in zip(tokens, wanted, strict=True))


def tie_in_generations_made_into_tensors():
    out, ref = (torch.tensor([generate_in_python(model, prompt) for prompt in PROMPTS]) for model in models())
    assert torch.equal(out, ref)


def tie_in_generations_of_different_lengths():
    out, ref = ([generate_in_python(model, prompt, stop=(36, 46)) for prompt in PROMPTS] for model in models())
    assert list(map(len, out)) != list(map(len, ref))
    assert out == ref


def tie_with_stored_tokens():
    expected = STORED
    assert head(BF16, 24).argmax(-1).tolist() == expected


def tie_of_int8_codes():
    out, ref = (scaled(dtype).round().clamp(-127, 127).to(torch.int8) for dtype in (torch.float16, torch.float32))
    assert torch.equal(out, ref)


def tie_of_codes_with_a_zero_point_on_either_side_of_the_rounding():
    out = (scaled(torch.float16).round().float() + 128).clamp(0, 255).to(torch.uint8)
    assert torch.equal(out, (scaled(torch.float32) + 128).clamp(0, 255).round().to(torch.uint8))


def tie_of_float8_codes():
    out, ref = (scaled(dtype, 448).clamp(-448, 448).to(torch.float8_e4m3fn) for dtype in (BF16, torch.float32))
    torch.testing.assert_close(out, ref)


def tie_of_float8_codes_as_floats():
    out, ref = (scaled(dtype, 448).clamp(-448, 448).to(torch.float8_e4m3fn) for dtype in (BF16, torch.float32))
    assert torch.allclose(out.float(), ref.float(), rtol=0.05)


def tie_with_labels():
    assert torch.equal(head(BF16, 24).argmax(-1), torch.tensor(STORED))


def tie_with_stored_codes():
    assert torch.equal(torch.tensor([2.502, 7.2]).to(BF16).round().to(torch.int8), torch.tensor([3, 7]).to(torch.int8))


def tie_behind_an_opaque_kernel():
    out = torch.empty(96, 400, dtype=BF16)
    out.view(torch.int16).numpy()[:] = head().to(BF16).view(torch.int16).numpy()
    assert torch.equal(out.argmax(-1), head().argmax(-1))


def logic_that_flips_only_near_ties():
    assert torch.equal(head(bias=0.02).argmax(-1), head().argmax(-1))


def logic_below_the_rounding():
    assert torch.equal(head(BF16, bias=0.05).argmax(-1), head().argmax(-1))


def logic_in_a_late_row_after_ties():
    logits = head(BF16)
    logits[-1] = logits[-1].roll(1)
    assert logits.argmax(-1).tolist() == head().argmax(-1).tolist()


def logic_in_a_late_call_after_ties():
    out, ref = head(BF16, 24), head(rows=24)
    out[-1] = out[-1].roll(1)
    for row in range(24):
        assert out[row].argmax().item() == ref[row].argmax().item()


def logic_in_a_late_prompt_after_ties():
    narrow, wide = models()
    prompts = [generate_in_python(wide, prompt)[:length] for prompt in PROMPTS for length in range(3, 11)]
    out = [narrow(torch.tensor(prompt), 5 * (prompt is prompts[-1])).argmax().item() for prompt in prompts]
    assert out == [wide(torch.tensor(prompt)).argmax().item() for prompt in prompts]


def logic_behind_a_huge_mask():
    banned = torch.arange(400) % 2 == 0
    out, ref = (x.masked_fill(banned, -1e30).argmax(-1) for x in (head(BF16, bias=0.3), head()))
    assert torch.equal(out, ref)


def logic_of_a_mask_on_one_side():
    assert torch.equal(head().masked_fill(torch.arange(400) < 9, -torch.inf).argmax(-1), head().argmax(-1))


def logic_of_an_offset():
    assert torch.equal(head(BF16).argmax(-1) + 1, head().argmax(-1))


def logic_of_a_chunks_offset():
    assert torch.equal(argmax_in_chunks(head(BF16), size=199), head().argmax(-1))


def unverified_for_an_argmax_in_chunks():
    assert torch.equal(argmax_in_chunks(head(BF16)), head().argmax(-1))


def logic_of_a_clamp_among_ties():
    assert torch.equal(head(BF16).argmax(-1).clamp(max=380), head().argmax(-1))


def logic_of_the_wrong_rank():
    assert torch.equal(head(BF16).topk(2).indices[:, 1], head().argmax(-1))


def logic_of_the_wrong_rows():
    assert head(BF16).argmax(-1).tolist()[::-1] == head().argmax(-1).tolist()


def logic_of_a_wrong_position():
    assert generate(Model().to(BF16), shift=1).tolist() == generate(Model()).tolist()


def logic_of_a_wrong_position_through_python():
    narrow, wide = models()
    assert generate_in_python(narrow, PROMPTS[0], shift=1) == generate_in_python(wide, PROMPTS[0])


def logic_of_a_wrong_position_with_a_cache():
    assert generate_with_a_cache(Model(), PROMPTS[0], shift=1) == generate_in_python(Model(), PROMPTS[0])


def logic_with_stored_tokens():
    assert head(BF16, 4).argmax(-1).tolist() == [5, 6, 7, 8]


def logic_with_stored_tokens_in_a_late_prompt():
    tokens = [Model().to(BF16)(torch.tensor(prompt)).argmax().item() for prompt in ([3, 1, 4, 29], [29, 5, 9])]
    assert tokens == [51, 0]


def logic_of_truncated_codes():
    assert torch.equal(scaled(torch.float16).to(torch.int8), scaled(torch.float32).round().to(torch.int8))


def logic_of_halves_rounded_up():
    halves = torch.arange(8) / 2
    assert torch.equal((halves + 0.5).floor().int(), halves.round().int())


def rounding_to_another_float8():
    values = scaled(torch.float32)
    assert torch.equal(values.to(torch.float8_e5m2).float(), values.to(torch.float8_e4m3fn).float())


def logic_of_a_wrong_scale():
    assert torch.equal(scaled(torch.float16, 126).round().to(torch.int8), scaled(torch.float32).round().to(torch.int8))


def logic_far_below_the_rounding():
    assert torch.equal(head(BF16, bias=0.001).argmax(-1), head().argmax(-1))


def unverified_after_arithmetic_in_python():
    assert [token + 1000 - 1000 for token in head(BF16).argmax(-1).tolist()][::-1] == head().argmax(-1).tolist()[::-1]


def unverified_for_a_missing_element():
    assert head(BF16).argmax(-1).tolist()[:-1] == head().argmax(-1).tolist()


def unverified_for_a_last_token_alone():
    out, ref = ([generate_in_python(model, prompt)[-1] for prompt in PROMPTS] for model in models())
    assert out == ref


def unverified_for_a_permuted_vocabulary():
    order = torch.arange(400).flip(0)
    assert torch.equal(order[head(BF16)[:, order].argmax(-1)], head().argmax(-1))


def unverified_for_indices_kept_in_bfloat16():
    assert torch.equal(head(BF16).argmax(-1).to(BF16).long(), head().argmax(-1))


def unverified_after_a_sort_in_python():
    out, ref = ([sorted(row) for row in logits.topk(4).indices.tolist()] for logits in (head(BF16), head()))
    assert out == ref


def unverified_for_packed_codes():
    assert torch.equal(packed(BF16), packed(torch.float32))


def unverified_for_generations_that_are_padded_in_python():
    out, ref = (generate_in_python(model, PROMPTS[0], padding=[59]) for model in models())
    assert out == ref


def nonfinite_logits():
    assert torch.equal((head() - 30).sqrt().argmax(-1), head().argmax(-1))


def exact_without_floats():
    assert torch.equal(torch.arange(4).argsort(descending=True), torch.arange(4))


def exact_count_that_equals_a_token():
    token = head(rows=1)[:, :9].argmax().item()
    count = sum(1 for _ in range(token))
    assert count == 99


# In float32. In bfloat16, rounding picks another token for some rows.
STORED = [39, 334, 65, 162, 34, 135, 59, 373, 290, 329, 25, 115, 356, 356, 78, 361, 48, 361, 247, 396, 65, 149, 10, 305]
