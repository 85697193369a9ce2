"""Describes a Triton launch and its arguments without holding on to their tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tolbot.shadow.tape.triton.targets import Target
from tolbot.tensors.internals.monkeypatch import Function


class Pointer(NamedTuple):
    """A pointer into one of the launch's storages. `offset` is in bytes, and `type` is Triton's, such as "*fp16"."""

    storage: int
    offset: int
    type: str
    # Those of the tensor that was passed.
    size: tuple[int, ...]
    stride: tuple[int, ...]


class Descriptor(NamedTuple):
    """A Triton `TensorDescriptor`, with a `Pointer` in place of its tensor."""

    base: Pointer
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str
    rounds_to_tf32: bool


@dataclass
class Launch:
    """A launch as it was about to run. It holds no reference to its tensors."""

    function: Function
    arguments: dict[str, Any]
    grid: tuple[int, ...]
    interpreted: bool
    target: Target
    # The types, such as "i64" or "constexpr", that the compiler gave to arguments. Any other has that of its value.
    types: Mapping[str, str]
    # The real address of each storage, for a kernel that is given addresses as integers.
    addresses: Sequence[int]


def is_one(value: object) -> bool:
    """Returns whether this is the integer 1, of which the compiler makes a constant."""
    return type(value) is int and value == 1


def tuple_like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """Returns the items as a tuple, a named one if `original` is."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
