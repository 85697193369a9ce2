"""The global gradient norm summed every parameter over the tensor-parallel ranks, so the small replicated ones, such
as norm weights, were counted once per rank and clipping was slightly too strong.

https://github.com/NVIDIA-NeMo/RL/pull/3788
"""

import torch


def clip_over_ranks(sharded, replicated, ranks, count_once):
    squares = torch.zeros(())
    for rank in range(ranks):
        local = [grad.chunk(ranks)[rank] for grad in sharded]
        if rank == 0 or not count_once:
            local += replicated
        squares = squares + sum(grad.square().sum() for grad in local)
    return torch.cat([(grad / (squares.sqrt() + 1e-6)).flatten() for grad in sharded + replicated])


def clipped(count_once):
    sharded, replicated = [torch.randn(64, 64) for _ in range(4)], [torch.randn(16) for _ in range(2)]
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in sharded + replicated]
    for param, grad in zip(params, sharded + replicated, strict=True):
        param.grad = grad.clone()
    torch.nn.utils.clip_grad_norm_(params, max_norm=1.0)
    return clip_over_ranks(sharded, replicated, 2, count_once), torch.cat([p.grad.flatten() for p in params])


def test_bug_replicas_counted_on_every_rank():
    actual, expected = clipped(count_once=False)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)


def test_rounding_replicas_counted_once():
    actual, expected = clipped(count_once=True)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=0)
