"""What tolbot needs from a kind of device."""

from typing import Protocol

from tolbot.model.device_specs import DeviceSpec
from tolbot.model.entries import Mode
from tolbot.model.results import Flags, Machine


class Device(Protocol):
    spec: DeviceSpec

    @property
    def name(self) -> str:
        return self.spec.name

    def absence(self) -> str | None:
        """Why the device cannot be used, with the remedy; None if it can."""

    def configure(self, mode: Mode) -> None:
        """Turns deterministic algorithms on, and TF32 or HF32 on or off. Works after `disable_global_flags()`."""

    def flags(self) -> Flags:
        """The flags in force, read back. Called for every check, so it is cheap and never raises."""

    def reduced_precision(self) -> tuple[bool, bool]:
        """Whether float32 matrix products, and convolutions, run in TF32 or HF32 now: flag on, and chip has it."""

    def seed(self, seed: int) -> None:
        """Seeds this device's generators."""

    def allocations(self) -> int:
        """A count that grows whenever a tensor is made on the device. Never initialises the device."""

    def failure(self) -> str | None:
        """The vendor's message, if the device has stopped working in this process. Never initialises the device."""

    def release_memory(self) -> None:
        """Hands back what the allocator has cached, for another process to use."""

    def compiler_absence(self) -> str | None:
        """What `torch.compile` lacks for this device, with the remedy."""

    def describe(self) -> Machine:
        """The chip, the versions and the flags."""
