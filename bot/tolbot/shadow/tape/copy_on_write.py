"""Large data, such as weights, stays where the test keeps it. It is copied only if something is about to change it."""

import torch

from tolbot.shadow.tape.budget import Budget
from tolbot.shadow.tape.ops import Version

_SMALLEST = 1 << 20
_BETWEEN_SWEEPS = 32 << 20
_WORDS_IN_A_ROW = 512


class BorrowedDataChangedError(Exception):
    """A kernel wrote to borrowed data where the record could not see."""


class CopyOnWrite:
    def __init__(self, budget: Budget, *, allowed: bool) -> None:
        self._budget, self._allowed = budget, allowed
        self._prints: dict[Version, torch.Tensor] = {}
        self._unswept = 0

    def __contains__(self, version: Version | None) -> bool:
        return version in self._prints

    def lends(self, version: Version, tensor: torch.Tensor) -> bool:
        """Whether the version is this tensor's own storage, and not that of a copy."""
        return (
            version in self and version.held is not None and version.held.untyped_storage() is tensor.untyped_storage()
        )

    def suits(self, flat: torch.Tensor) -> bool:
        return self._allowed and flat.nbytes >= _SMALLEST

    def take(self, version: Version, flat: torch.Tensor) -> None:
        self._unswept += flat.nbytes
        if self._unswept > _BETWEEN_SWEEPS:
            self._sweep()
        version.held, self._prints[version] = flat, _print_of(flat)

    def end(self, version: Version) -> None:
        """Before a write to its storage. Values that nothing has read, such as a layer's first weights, are dropped."""
        assert version.held is not None
        if version.is_read:
            self._keep(version, version.held, copy=True)
        else:
            version.held = None
            del self._prints[version]

    def verify(self) -> None:
        for version in self._prints:
            self._verify(version)

    def _verify(self, version: Version) -> None:
        flat = version.held
        assert flat is not None
        if flat.untyped_storage().nbytes() < flat.nbytes or not torch.equal(_print_of(flat), self._prints[version]):
            raise BorrowedDataChangedError

    def _keep(self, version: Version, flat: torch.Tensor, *, copy: bool) -> None:
        self._verify(version)
        self._budget.spend(flat.nbytes)
        version.held = flat.to("cpu", copy=copy)
        del self._prints[version]

    def _sweep(self) -> None:
        """What the test has let go is the record's own, and must leave the device."""
        self._unswept = 0
        for version in list(self._prints):
            flat = version.held
            assert flat is not None
            # One use is `flat`, and one the storage's Python object.
            storage = flat.untyped_storage()
            if torch._C._storage_Use_Count(storage._cdata) <= 2:
                self._keep(version, flat, copy=False)


def _print_of(flat: torch.Tensor) -> torch.Tensor:
    """Sums by row and by column, so that values can't change places unnoticed."""
    raw, row = flat.view(torch.uint8), 8 * _WORDS_IN_A_ROW
    whole = len(raw) // row * row
    words = raw[:whole].view(torch.int64).view(-1, _WORDS_IN_A_ROW)
    return torch.cat([words.sum(0), words.sum(1), raw[whole:].long()]).cpu()
