"""How the parameters behind a positional test id are described."""

import dataclasses
import enum
import functools
import random
from pathlib import Path

import numpy as np
import torch

from tolbot.plugin.parameters import describe


@dataclasses.dataclass
class Config:
    heads: int


class Plain:
    def __init__(self, size):
        self.size, self._cache = size, object()


class Broken:
    def __getattr__(self, name):
        raise RuntimeError(name)


def values():
    loop = []
    loop.append(loop)
    return [
        *(torch.float16, torch.bfloat16, np.dtype("float32"), np.float16, (3, 4), (4, 3), torch.Size([5])),
        *(torch.randn(3), torch.randn(4), torch.randn(3).half(), np.random.rand(3), [random.random()], [1e-5], [0]),
        *({"a": 1}, {"a": 2}, {"x", "y", "z"}, Config(1), Config(2), Plain(1), Plain(2), object(), Broken(), loop),
        *(torch.nn.GELU(), torch.nn.GELU("tanh"), torch.nn.Linear(2, 3), torch.nn.Sequential(torch.nn.ReLU())),
        *(lambda x: x + 1, lambda x: x - 1, [torch.sin], [torch.cos], functools.partial(torch.sum, dim=0)),
        *(functools.partial(torch.sum, dim=1), [enum.Enum("Kind", "A").A], [repr(Plain(0))], [np.float32(0.5)]),
        Path(f"/run{random.random()}/weights.pt"),
    ]


def test_parameters_are_told_apart_by_what_is_stable():
    kept = values(), values()
    first, second = ([describe(value) for value in side] for side in kept)
    assert first == second
    assert len(set(first)) == len(first)
    assert describe([torch.randn(2, 3), torch.device("cuda:1"), {"b", "a"}]) == "(float32[2, 3], cuda, {'a', 'b'})"
