"""Copy-on-write for large tensors, such as weights.

The tape borrows the test's own storage, and copies it only when something is about to change it.
"""

import torch

from tolbot.shadow.tape.budget import Budget
from tolbot.shadow.tape.ops import Version

_MIN_BORROWED_BYTES = 1 << 20
_BYTES_BETWEEN_SWEEPS = 32 << 20
_WORDS_PER_ROW = 512


class BorrowedDataChangedError(Exception):
    """Raised when borrowed data was changed by a kernel whose write the recorder could not see."""


class CopyOnWrite:
    """The set of versions whose data is borrowed from the test, each with a checksum that detects unseen writes."""

    def __init__(self, budget: Budget, *, allowed: bool) -> None:
        self._budget, self._allowed = budget, allowed
        self._checksums: dict[Version, torch.Tensor] = {}
        self._bytes_since_sweep = 0

    def __contains__(self, version: Version | None) -> bool:
        return version in self._checksums

    def is_borrowed_from(self, version: Version, tensor: torch.Tensor) -> bool:
        """Returns whether the version's data is borrowed from this tensor's own storage, not from a copy of it."""
        return (
            version in self
            and version.stored is not None
            and version.stored.untyped_storage() is tensor.untyped_storage()
        )

    def can_borrow(self, flat: torch.Tensor) -> bool:
        """Returns whether borrowing is allowed and the storage is large enough to be worth it."""
        return self._allowed and flat.nbytes >= _MIN_BORROWED_BYTES

    def borrow(self, version: Version, flat: torch.Tensor) -> None:
        """Makes `flat` the version's data without copying it."""
        self._bytes_since_sweep += flat.nbytes
        if self._bytes_since_sweep > _BYTES_BETWEEN_SWEEPS:
            self._sweep()
        version.stored, self._checksums[version] = flat, _checksum(flat)

    def stop_borrowing(self, version: Version) -> None:
        """Stops borrowing, before a write to the storage.

        The values are copied if anything has read them. Otherwise, as with a layer's initial weights, they are dropped.
        """
        assert version.stored is not None
        if version.is_read:
            self._take_ownership(version, version.stored, copy=True)
        else:
            version.stored = None
            del self._checksums[version]

    def verify(self) -> None:
        """Raises `BorrowedDataChangedError` if any borrowed data no longer matches its checksum."""
        for version in self._checksums:
            self._verify(version)

    def _verify(self, version: Version) -> None:
        flat = version.stored
        assert flat is not None
        if flat.untyped_storage().nbytes() < flat.nbytes or not torch.equal(_checksum(flat), self._checksums[version]):
            raise BorrowedDataChangedError

    def _take_ownership(self, version: Version, flat: torch.Tensor, *, copy: bool) -> None:
        """Moves borrowed data to the CPU as the tape's own, and charges it to the budget."""
        self._verify(version)
        self._budget.spend(flat.nbytes)
        version.stored = flat.to("cpu", copy=copy)
        del self._checksums[version]

    def _sweep(self) -> None:
        """Takes over the storages that the test no longer refers to, so that they leave the device."""
        self._bytes_since_sweep = 0
        for version in list(self._checksums):
            flat = version.stored
            assert flat is not None
            # One reference is `flat`, and the other is the storage's Python object.
            storage = flat.untyped_storage()
            if torch._C._storage_Use_Count(storage._cdata) <= 2:
                self._take_ownership(version, flat, copy=False)


def _checksum(flat: torch.Tensor) -> torch.Tensor:
    """Returns sums of the raw words by row and by column, so that values can't swap places unnoticed."""
    raw, row_bytes = flat.view(torch.uint8), 8 * _WORDS_PER_ROW
    end_of_rows = len(raw) // row_bytes * row_bytes
    words = raw[:end_of_rows].view(torch.int64).view(-1, _WORDS_PER_ROW)
    return torch.cat([words.sum(0), words.sum(1), raw[end_of_rows:].long()]).cpu()
