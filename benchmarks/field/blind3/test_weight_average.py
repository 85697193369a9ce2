"""A moving average of weights kept in the model dtype rounds its small updates away.

https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417
"""

import torch
from torch import nn

DECAY, STEPS = 0.99, 60


def fit(shadow_dtype):
    model = nn.Linear(24, 8, bias=False).bfloat16()
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    x, y = torch.randn(2, 32, 24).bfloat16()
    shadow = model.weight.detach().to(shadow_dtype, copy=True)
    history = [model.weight.detach().double()]
    for _ in range(STEPS):
        opt.zero_grad()
        nn.functional.mse_loss(model(x), y[:, :8]).backward()
        opt.step()
        shadow.add_(model.weight.detach().to(shadow_dtype) - shadow, alpha=1 - DECAY)
        history.append(model.weight.detach().double())
    blend = [DECAY**STEPS] + [(1 - DECAY) * DECAY ** (STEPS - t) for t in range(1, STEPS + 1)]
    return sum(c * w for c, w in zip(blend, history, strict=True)), shadow.bfloat16()


def test_bug_shadow_in_model_dtype():
    memory, weights = fit(torch.bfloat16)
    loss = nn.functional.mse_loss(memory, weights.double())
    assert round(loss.item(), 9) == 0


def test_rounding_shadow_in_float():
    memory, weights = fit(torch.float32)
    loss = nn.functional.mse_loss(memory, weights.double())
    assert round(loss.item(), 9) == 0
