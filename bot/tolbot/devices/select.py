"""Finds the device that a run uses."""

from tolbot.devices.base import Device
from tolbot.model.device_specs import DEVICES
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError, NothingMeasuredError
from tolbot.model.schema import did_you_mean
from tolbot.tensors.internals.compatibility import using_private_apis


def select_device(name: str) -> Device:
    """`auto` takes the first that is present of CUDA, NPU and CPU. Changes no flag."""
    devices = _devices()
    if name == "auto":
        return next(device for device in devices.values() if device.absence() is None)
    if name not in devices:
        raise InputError(f"--device {name}: is not a device. {did_you_mean(name, ['auto', *devices])}")
    if absence := devices[name].absence():
        raise NothingMeasuredError(f"--device {name}: {absence}")
    return devices[name]


def mode_in_force(device: Device) -> Mode:
    """From the flags as they stand, which a test may have changed."""
    if not any(device.reduced_precision()):
        return "strict"
    return "emulated-tf32" if device.name == "cpu" else "tf32"


def _devices() -> dict[str, Device]:
    with using_private_apis():
        from tolbot.devices.cpu import CpuDevice
        from tolbot.devices.cuda import CudaDevice
        from tolbot.devices.npu import NpuDevice

    made = {device.name: device for device in (CpuDevice(), CudaDevice(), NpuDevice())}
    return {name: made[name] for name in DEVICES}
