"""Shifts the seeds that a suite sets for itself, so that a replay can draw other inputs."""

import functools
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import torch

from tolbot.model.device_specs import CPU, DEVICES

_STRIDE = 0x9E3779B1


class SeedOffsets:
    """Patches the seeding functions of torch, numpy and `random` to shift each seed by a multiple of the input index.

    Create it before the project is imported, so that functions imported by name are patched too.
    """

    def __init__(
        self, input_index: int, around: Callable[[bool], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """Each seed is set inside the context `around`, which is told whether the generator is a private one."""
        self.input_index, self._around = input_index, around
        self.seeds_set = 0
        torch.manual_seed = torch.random.manual_seed = self._shifting(torch.manual_seed)
        for module in (getattr(torch, name) for name in DEVICES if name != CPU.name and hasattr(torch, name)):
            module.manual_seed = self._shifting(module.manual_seed)
            module.manual_seed_all = self._shifting(module.manual_seed_all)
        random.seed = self._shifting(random.seed)
        _subclass(torch, "Generator", "manual_seed", self._shifting(torch.Generator.manual_seed, 1, private=True))
        if find_spec("numpy"):
            numpy: Any = import_module("numpy.random")
            numpy.seed, numpy.default_rng = self._shifting(numpy.seed), self._shifting(numpy.default_rng, private=True)
            _subclass(numpy, "RandomState", "__init__", self._shifting(numpy.RandomState.__init__, 1, private=True))

    def _shifting(self, original: Callable[..., Any], position: int = 0, *, private: bool = False) -> Any:
        """Wraps `original` to shift its seed, which is the argument at `position` or the keyword `seed`."""

        def shift(seed: Any) -> Any:
            return (
                (int(seed) + self.input_index * _STRIDE) % 2**32
                if self.input_index and isinstance(seed, Integral)
                else seed
            )

        @functools.wraps(original)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            self.seeds_set += 1
            shifted = (shift(value) if index == position else value for index, value in enumerate(args))
            with self._around(private):
                return original(*shifted, **{name: shift(v) if name == "seed" else v for name, v in kwargs.items()})

        return seeded


def _subclass(module: Any, name: str, method: str, replacement: Callable[..., Any]) -> None:
    """Replaces a class with a subclass that overrides `method`, since classes written in C cannot be patched.

    `isinstance` with the subclass still accepts instances of the original.
    """
    original = getattr(module, name)
    meta: Any = type(name, (type(original),), {"__instancecheck__": lambda _, instance: isinstance(instance, original)})
    setattr(module, name, meta(name, (original,), {method: replacement, "__module__": module.__name__}))
