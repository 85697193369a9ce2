"""Makes sure that a model under `torch.compile` is really compiled, and from scratch."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from tolbot.testing.cannot_check import CannotCheckError

_last_call: Hashable = None


@contextmanager
def ensure_compiled(replayed_call: Hashable, *, random: bool) -> Iterator[None]:
    """Resets the compiler, and raises `CannotCheckError` if the block compiles nothing.

    Dynamo runs eagerly past its recompile limit or a suppressed error, and eager would be compared with itself.

    `replayed_call` identifies a call that diagnosis repeats. Its compiled code is kept from one input to the next.
    `random` makes Inductor draw the same random numbers as eager mode.
    """
    from torch import _dynamo as dynamo
    from torch._inductor import config as inductor

    global _last_call
    from_scratch, _last_call = replayed_call is None or replayed_call != _last_call, replayed_call
    if from_scratch:
        torch.compiler.reset()
    graphs = dynamo.utils.counters["stats"]["unique_graphs"]
    limits = {"recompile_limit": 256, "suppress_errors": False, "automatic_dynamic_shapes": False}
    with dynamo.config.patch(limits), inductor.patch(fallback_random=random or inductor.fallback_random):
        yield
    if from_scratch and dynamo.utils.counters["stats"]["unique_graphs"] == graphs:
        _last_call = None
        raise CannotCheckError(
            "torch.compile compiled nothing, so eager would be compared with itself. "
            "Look for TORCHDYNAMO_DISABLE, `torch.compiler.disable` or a forced stance."
        )
