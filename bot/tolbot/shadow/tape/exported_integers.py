"""An index of the integers that left torch, for finding the tensor element behind each one that a test compares.

Tokens repeat, so a value alone says little. An element is named by its address: its offset in its version's storage,
plus a base for that version.
"""

import marshal
import struct
from typing import Any

import torch

from tolbot.numerics.thresholds import MIN_MATCHING_INTEGERS
from tolbot.shadow.tape.budget import Budget
from tolbot.shadow.tape.ops import Ref, Version
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.integers import MISSING, SmallInteger

INTEGER_EXPORTS = "item", "__int__", "tolist", "numpy"
UNKNOWN = -1
# An address holds the offset in its low bits.
_OFFSET_BITS = 40
_BYTES_PER_NUMBER = 200


class ExportedIntegers:
    """A test's exported integers. Python's are known by identity, and arrays by their memory."""

    def __init__(self, budget: Budget) -> None:
        self.refs: list[Ref] = []
        self._budget = budget
        self._versions: list[Version] = []
        self._bases: dict[Version, int] = {}
        # Holding each number and array keeps its id and its memory from being reused.
        self._numbers: dict[int, tuple[int, int]] = {}
        self._arrays: list[tuple[Any, Ref]] = []

    def add(self, ref: Ref, result: Any, method: str) -> Any:
        """Records that `method` exported `ref` as `result`. Returns an equal one whose integers are all distinct."""
        if ref.inexact or not ref.version:
            return result
        self.refs.append(ref)
        if type(result) not in (int, list):
            self._arrays.append((result, ref))
            return result
        addresses = self.addresses(ref)
        self._budget.spend(addresses.numel() * _BYTES_PER_NUMBER)
        noted = self._noted(result, addresses.tolist())
        # `int()` takes no subclass.
        return result if method == "__int__" and type(noted) is not int else noted

    def addresses(self, ref: Ref) -> torch.Tensor:
        """Returns the address of each element of a tensor on the tape."""
        assert ref.version
        if ref.version not in self._bases:
            self._bases[ref.version] = len(self._versions) << _OFFSET_BITS
            self._versions.append(ref.version)
        return offsets_of(ref) + self._bases[ref.version]

    def by_version(self, addresses: torch.Tensor) -> list[tuple[Version, torch.Tensor, torch.Tensor]]:
        """Groups flat addresses, and returns each version with its places among them and their offsets in it."""
        numbers = addresses >> _OFFSET_BITS
        places = {number: (numbers == number).nonzero()[:, 0] for number in numbers.unique().tolist() if number >= 0}
        return [(self._versions[n], at, addresses[at] - (n << _OFFSET_BITS)) for n, at in places.items()]

    def origins(self, storages: Storages, part: Any) -> torch.Tensor:
        """Returns the address of each integer of a tensor, an array or a flat list, or `UNKNOWN`."""
        if isinstance(part, list):
            known = [self._numbers.get(id(number), (0, UNKNOWN))[1] for number in part]
            return torch.tensor(known, dtype=torch.int64, device="cpu")
        if isinstance(part, torch.Tensor) and is_plain(part):
            return self.addresses(storages.read(part))
        for export in () if isinstance(part, torch.Tensor) else reversed(self._arrays):
            if (addresses := self._as_a_view(part, *export)) is not None:
                return addresses
        return torch.full(tuple(part.shape), UNKNOWN, device="cpu")

    def origins_by_value(self, values: torch.Tensor) -> torch.Tensor:
        """Returns addresses for integers that were copied outside torch, as by `torch.tensor(tokens)`.

        The end of each row must match one run of the exports better than any other. Its start may be a prompt.
        """
        found = torch.full(values.shape, UNKNOWN, device="cpu")
        if not self.refs or not values.ndim:
            return found
        stream = torch.cat([ref.real.reshape(-1).double() for ref in self.refs])
        addresses = torch.cat([self.addresses(ref).reshape(-1) for ref in self.refs])
        for row, into in zip(values.reshape(-1, values.shape[-1]), found.view(-1, values.shape[-1]), strict=True):
            wanted, ends, length = row[row != MISSING].tolist(), torch.arange(len(stream), device="cpu"), 0
            for value in reversed(wanted):
                if not len(longer := ends[(ends >= length) & (stream[ends - length] == value)]):
                    break
                ends, length = longer, length + 1
            if length >= MIN_MATCHING_INTEGERS and len(addresses[ends].unique()) == 1:
                into[len(wanted) - length : len(wanted)] = addresses[ends[0] + 1 - length : ends[0] + 1]
        return found

    def _as_a_view(self, array: Any, exported: Any, ref: Ref) -> torch.Tensor | None:
        """Returns the addresses of an array that views the memory of an exported one, and still has its values."""
        assert ref.version
        if array.dtype != exported.dtype or not array.size or not hasattr(array, "ctypes"):
            return None
        start = ref.offset + (array.ctypes.data - exported.ctypes.data) // array.itemsize
        view = Ref(ref.version, ref.dtype, array.shape, tuple(step // array.itemsize for step in array.strides), start)
        offsets = offsets_of(view)
        if offsets.min() < 0 or offsets.max() >= ref.version.length:
            return None
        return self.addresses(view) if (ref.version.real[offsets].numpy() == array).all() else None

    def _noted(self, value: Any, address: Any) -> Any:
        if isinstance(value, list):
            return [self._noted(*pair) for pair in zip(value, address, strict=True)]
        own = _own_object(value)
        self._numbers[id(own)] = own, address
        return own


def offsets_of(ref: Ref) -> torch.Tensor:
    """Returns the offset of each element of a tensor in its storage."""
    offsets = torch.tensor(ref.offset, device="cpu")
    for size, stride in zip(ref.size, ref.stride, strict=True):
        offsets = offsets[..., None] + torch.arange(size, device="cpu") * stride
    return offsets


def _own_object(number: int) -> int:
    """Returns an equal integer that nothing else is: a plain `int`, if this Python can make one.

    Python shares one object for each small integer. Up to 3.13, `marshal` doesn't when it reads the form for long ones.
    """
    if number is not int(str(number)):
        return number
    digits = struct.pack("<iH", 1 if number > 0 else -1, abs(number)) if number else struct.pack("<i", 0)
    own: int = marshal.loads(b"l" + digits)
    return SmallInteger(number) if own is number else own
