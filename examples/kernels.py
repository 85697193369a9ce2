"""A small kernel library with one honest rounding error and four faults."""

import random
from concurrent.futures import ThreadPoolExecutor, as_completed
from time import sleep

import torch
import triton
import triton.language as tl


def split_k_matmul(a: torch.Tensor, b: torch.Tensor, block: int = 128) -> torch.Tensor:
    """Correct. Each partial product is rounded to the inputs' dtype before they are added."""
    parts = [a[:, k : k + block] @ b[k : k + block] for k in range(0, a.shape[1], block)]
    return sum(parts[1:], parts[0])


@triton.jit
def _layer_norm(x_pointer, y_pointer, width, eps, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + lanes, lanes < width
    x = tl.load(x_pointer + at, mask=inside, other=0.0).to(tl.float32)
    centred = x - tl.sum(x) / width
    variance = tl.sum(centred * centred) / width
    tl.store(y_pointer + at, centred * tl.rsqrt(variance + eps), mask=inside)


def layer_norm(x: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    """A bug: the lanes that pad a row are no longer zero once it is centred, and leak into the variance."""
    y, (rows, width) = torch.empty_like(x), x.shape
    _layer_norm[(rows,)](x, y, width, eps, BLOCK=triton.next_power_of_2(width))
    return y


def mean_loss(losses: torch.Tensor) -> torch.Tensor:
    """Unstable: once the total is large, bfloat16 drops most of each new term."""
    total = torch.zeros_like(losses[0])
    for loss in losses:
        total = total + loss
    return total / len(losses)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Gives NaN: without subtracting the maximum, `exp` overflows float16."""
    weights = x.exp()
    return weights / weights.sum(-1, keepdim=True)


def column_sums(x: torch.Tensor) -> torch.Tensor:
    """Racy: adds blocks in the order in which their threads finish, as atomic adds do."""

    def block_sum(block: torch.Tensor) -> torch.Tensor:
        sleep(random.SystemRandom().uniform(0, 0.005))  # Stands in for a GPU's scheduler.
        return block.sum(0)

    total = torch.zeros_like(x[0])
    with ThreadPoolExecutor(16) as pool:
        for done in as_completed(pool.submit(block_sum, block) for block in x.chunk(16)):
            total += done.result()
    return total


def rms_norm(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Correct, and within its test's tolerance."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
