"""Losses and their gradients compared with stored values."""

import math
import unittest

import numpy as np
import torch
import torch.nn.functional as F


def token_cross_entropy(logits, target):
    total = logits.new_zeros(())
    for row, label in zip(logits.split(4), target.split(4), strict=True):
        total = total + F.cross_entropy(row, label, reduction="sum")
    return total / len(target)


class TokenLossTest(unittest.TestCase):
    def test_rounding_token_cross_entropy(self):
        torch.manual_seed(19)
        logits, target = torch.randn(160, 50).bfloat16(), torch.randint(50, (160,))
        out = token_cross_entropy(logits, target)
        self.assertAlmostEqual(out.item(), 4.1875, places=3)


def binary_log_loss(p, y, eps=1e-7):
    return -(y * (p + eps).log() + (1 - y) * (1 - p + eps).log()).mean(-1)


def test_bug_binary_log_loss():
    torch.manual_seed(25)
    p, y = torch.randn(4, 32).sigmoid(), (torch.rand(4, 32) > 0.5).float()
    out = binary_log_loss(p, y)
    expected = [0.724274754524231, 0.9182157516479492, 0.8310960531234741, 0.870087206363678]
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-7, atol=0)


def dice_loss(logits, mask, smooth=1.0):
    p = logits.sigmoid()
    return 1 - 2 * ((p * mask).sum() + smooth) / (p.sum() + mask.sum() + smooth)


DICE = 5.089749e-01


def test_bug_dice_loss():
    torch.manual_seed(23)
    logits, mask = torch.randn(2, 24, 24), (torch.rand(2, 24, 24) > 0.5).float()
    out = dice_loss(logits, mask)
    assert abs(out.item() - DICE) < 1e-5


def regression_gradient(w, x, y, micro_batch=8):
    w = w.clone().requires_grad_()
    for xb, yb in zip(x.split(micro_batch), y.split(micro_batch), strict=True):
        (F.mse_loss(xb @ w, yb) * len(xb) / len(x)).backward()
    return w.grad


def test_rounding_regression_gradient():
    torch.manual_seed(28)
    w, x, y = torch.randn(6).bfloat16(), torch.randn(64, 6).bfloat16(), torch.randn(64).bfloat16()
    out = regression_gradient(w, x, y)
    expected = torch.tensor([1.7266e00, -3.9453e-01, 1.3750e00, -1.0107e-01, 1.7500e00, 1.3516e00])
    assert torch.allclose(expected, out.float(), rtol=1e-3, atol=1e-4)


def pairwise_distance(a, b):
    squared = a.pow(2).sum(-1)[:, None] + b.pow(2).sum(-1)[None] - 2 * a @ b.T
    return squared.clamp(min=0).sqrt()


def test_rounding_pairwise_distance():
    torch.manual_seed(26)
    a, b = torch.rand(2, 4, 32)
    out = pairwise_distance(a, b)
    expected = [
        [2.5316555500030518, 2.5863420963287354, 2.6768875122070312, 2.1590499877929688],
        [1.7370514869689941, 2.158900022506714, 1.9842314720153809, 2.0065503120422363],
        [2.2018351554870605, 2.289013147354126, 2.330228567123413, 2.5571470260620117],
        [2.7714033126831055, 2.542745590209961, 2.644094705581665, 2.9183552265167236],
    ]
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-7, atol=0)


def contrastive_gradient(a, b, temperature=0.07):
    a = a.clone().requires_grad_()
    logits = F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T / temperature
    labels = torch.arange(len(a))
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits, labels)) / 2
    return torch.autograd.grad(loss, a)[0]


def test_bug_contrastive_gradient():
    torch.manual_seed(27)
    a, b = torch.randn(2, 8, 32).bfloat16()
    out = contrastive_gradient(a, b)[:3, :3]
    expected = torch.tensor(
        [
            [-1.0071e-02, -1.9653e-02, 1.1328e-01],
            [5.6152e-02, -2.3926e-02, 1.6504e-01],
            [-5.5908e-02, -5.9814e-03, -1.7456e-02],
        ]
    )
    assert torch.allclose(expected, out.float(), rtol=1e-2, atol=1e-4)


def smoothed_cross_entropy(logits, target, smoothing=0.1):
    logp = logits.log_softmax(-1)
    nll = -logp.gather(1, target[:, None])[:, 0]
    uniform = -logp.sum(-1) / (logits.shape[-1] - 1)
    return ((1 - smoothing) * nll + smoothing * uniform).mean()


class SmoothedLossTest(unittest.TestCase):
    def test_bug_smoothed_cross_entropy(self):
        torch.manual_seed(20)
        logits, target = torch.randn(24, 64).half(), torch.randint(64, (24,))
        out = smoothed_cross_entropy(logits, target)
        self.assertAlmostEqual(4.6328, out.item(), places=3)


def gaussian_kl(mu, logvar):
    return 0.5 * (mu.pow(2) + logvar.exp() - 1).sum(-1)


def test_bug_gaussian_kl():
    g = torch.Generator().manual_seed(21)
    mu = torch.randn(3, 32, generator=g)
    logvar = 0.1 * torch.randn(3, 32, generator=g)
    out = gaussian_kl(mu, logvar)
    torch.testing.assert_close(out, torch.tensor([11.1480, 17.2428, 18.0728]), rtol=1e-4, atol=1e-4)


def sequence_log_likelihood(logits, tokens):
    picked = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    total = torch.zeros_like(picked[:, 0])
    for step in picked.unbind(1):
        total = total + step
    return total


def test_rounding_sequence_log_likelihood():
    g = torch.Generator().manual_seed(22)
    logits = torch.randn(3, 200, 30, generator=g)
    tokens = torch.randint(30, (3, 200), generator=g)
    out = sequence_log_likelihood(logits, tokens)
    torch.testing.assert_close(out, torch.tensor([-776.1530, -763.8416, -740.7099]), rtol=0, atol=1e-4)


def distillation_loss(student, teacher, temperature=2.0):
    logq, logp = (student / temperature).log_softmax(-1), (teacher / temperature).log_softmax(-1)
    cross, entropy = -(logp.exp() * logq).sum(-1).mean(), -(logp.exp() * logp).sum(-1).mean()
    return (cross - entropy) * temperature**2


DISTILLATION = 0.05278606340289116


def test_rounding_distillation_loss():
    torch.manual_seed(24)
    teacher = torch.randn(8, 100)
    student = teacher + 0.3 * torch.randn(8, 100)
    out = distillation_loss(student, teacher)
    assert math.isclose(out.item(), DISTILLATION, rel_tol=1e-7)
