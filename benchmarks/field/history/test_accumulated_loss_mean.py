"""Gradient accumulation averaged each micro-batch's mean loss, which weighs tokens wrongly when the lengths differ.
Fixed by dividing by the whole batch's token count: huggingface/transformers#34191."""

import torch
import torch.nn.functional as F


def both(divisor):
    torch.manual_seed(0)
    hidden = torch.randn(4, 64, 32).bfloat16()
    weight = (torch.randn(40, 32) * 0.2).bfloat16().requires_grad_()
    labels = torch.randint(40, (4, 64))
    for row, padding in enumerate((0, 3, 1, 5)):
        labels[row, 64 - padding :] = -100
    counts = (labels != -100).sum(1)
    for h, y, count in zip(hidden, labels, counts, strict=False):
        (F.cross_entropy((h @ weight.T).float(), y, reduction="sum") / divisor(count, counts)).backward()
    whole = F.cross_entropy((hidden @ weight.T).float().flatten(0, 1), labels.flatten())
    return weight.grad, torch.autograd.grad(whole, weight)[0]


def test_bug_mean_of_means():
    got, want = both(lambda count, counts: count * len(counts))
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1.6e-2)


def test_rounding_one_divisor():
    got, want = both(lambda count, counts: counts.sum())
    torch.testing.assert_close(got, want)
