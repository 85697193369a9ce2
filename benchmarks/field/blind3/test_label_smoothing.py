"""Label smoothing spreads its mass over V - 1 classes where the reference uses all V.

https://github.com/ml-explore/mlx/pull/166
"""

import math

import torch
import torch.nn.functional as F

VOCAB = 4096


def smoothed_loss(logits, target, skip_target, amount=0.1):
    nll = logits.logsumexp(-1, keepdim=True) - logits
    picked = nll.gather(-1, target[:, None]).squeeze(-1)
    others = (nll.sum(-1) - picked) / (VOCAB - 1) if skip_target else nll.mean(-1)
    return ((1 - amount) * picked + amount * others).mean()


def loss_curves(skip_target):
    first, second = [], []
    for _ in range(24):
        logits, target = torch.randn(4, VOCAB), torch.randint(VOCAB, (4,))
        logits[torch.arange(4), target] += 1.0
        first.append(smoothed_loss(logits, target, skip_target).item())
        second.append(F.cross_entropy(logits, target, label_smoothing=0.1).item())
    return first, second


def test_bug_mass_on_other_classes_only():
    first, second = loss_curves(skip_target=True)
    assert all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(first, second, strict=True))


def test_rounding_mass_on_every_class():
    first, second = loss_curves(skip_target=False)
    assert all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(first, second, strict=True))
