"""`fall_back`, which makes compiled code run some operators eagerly."""

import re
from contextlib import ExitStack
from typing import Any

import torch

from tolbot.compiler.inductor import set_fallbacks


def fall_back(*operators: str) -> ExitStack:
    """Makes Inductor call the eager kernels of operators, named like "aten.gelu" or "aten.gelu.default".

    Calls add up. The effect is immediate and permanent or, as `with fall_back(...):`, lasts until the block ends.
    """
    overloads = [overload for name in operators for overload in _overloads(name)]
    undo = ExitStack()
    undo.callback(torch.compiler.reset)
    undo.enter_context(set_fallbacks(overloads))
    torch.compiler.reset()
    return undo


def _overloads(name: str) -> list[Any]:
    """Returns the overload that `name` names, or all of the operator's if it names none."""
    found = re.fullmatch(r"(?:torch\.ops\.)?(\w+)\.(\w+)(?:\.(\w+))?", str(name))
    packet = found and getattr(getattr(torch.ops, found[1], None), found[2], None)
    if not found or packet is None or (found[3] and found[3] not in packet.overloads()):
        raise ValueError(f'{name!r} is no operator. Give a name such as "aten.gelu" or "aten.gelu.default".')
    return [getattr(packet, overload) for overload in ([found[3]] if found[3] else packet.overloads())]
