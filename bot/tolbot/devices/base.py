"""What tolbot needs from a kind of device."""

from typing import Protocol

from tolbot.model.device_specs import DeviceSpec
from tolbot.model.entries import Mode
from tolbot.model.results import Flags, Machine


class Device(Protocol):
    """The interface of one kind of device: CPU, CUDA or NPU."""

    spec: DeviceSpec

    @property
    def name(self) -> str:
        return self.spec.name

    def why_unavailable(self) -> str | None:
        """Returns why the device cannot be used and how to fix that, or None if it can be."""

    def configure(self, mode: Mode) -> None:
        """Turns deterministic algorithms on, and TF32 or HF32 on or off. Works after `disable_global_flags()`."""

    def flags(self) -> Flags:
        """Reads back the current flags. It is called for every check, so it is cheap and never raises."""

    def reduced_precision(self) -> tuple[bool, bool]:
        """Returns whether float32 `(matmuls, convolutions)` run in TF32 or HF32: the flag is on and the chip has it."""

    def seed(self, seed: int) -> None:
        """Seeds this device's generators."""

    def allocations(self) -> int:
        """Returns a count that grows whenever a tensor is created on the device. Never initialises the device."""

    def failure(self) -> str | None:
        """Returns the vendor's message if the device has stopped working in this process. Never initialises it."""

    def release_memory(self) -> None:
        """Frees the allocator's cache, for another process to use."""

    def why_cannot_compile(self) -> str | None:
        """Returns what `torch.compile` lacks for this device and how to fix that, or None if it lacks nothing."""

    def describe(self) -> Machine:
        """Returns the chip, the versions and the flags."""
