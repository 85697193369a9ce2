"""Finds the device that a run uses."""

from tolbot.devices.base import Device
from tolbot.model.device_specs import CPU, DEVICES
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError, NothingMeasuredError
from tolbot.model.schema import did_you_mean
from tolbot.tensors.internals.compatibility import using_private_apis


def select_device(name: str) -> Device:
    """Returns the named device, or for `auto` the one that the tests would pick. Changes no flag."""
    if name == "auto":
        device = first_available()
        if device.name == CPU.name:
            from tolbot.devices.unsupported import refuse_unsupported

            refuse_unsupported()
        return device
    devices = _devices()
    if name not in devices:
        raise InputError(f"--device {name}: is not a device. {did_you_mean(name, ['auto', *devices])}")
    if reason := devices[name].why_unavailable():
        raise NothingMeasuredError(f"--device {name}: {reason}")
    return devices[name]


def first_available() -> Device:
    """Returns the first available of CUDA, NPU and CPU, whatever other accelerator is present."""
    return next(device for device in _devices().values() if device.why_unavailable() is None)


def mode_in_force(device: Device) -> Mode:
    """Returns the mode that the current flags amount to. A test may have changed them."""
    if not any(device.reduced_precision()):
        return "strict"
    return "emulated-tf32" if device.name == "cpu" else "tf32"


def _devices() -> dict[str, Device]:
    with using_private_apis():
        from tolbot.devices.cpu import CpuDevice
        from tolbot.devices.cuda import CudaDevice
        from tolbot.devices.npu import NpuDevice

    by_name = {device.name: device for device in (CpuDevice(), CudaDevice(), NpuDevice())}
    return {name: by_name[name] for name in DEVICES}
