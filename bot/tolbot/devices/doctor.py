"""Checks that a runner computes as its flags say, before any test depends on it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Literal

import torch
from msgspec import Struct

from tolbot.devices import probes
from tolbot.devices.base import Device
from tolbot.devices.subprocess_probe import first_line, probe_in_subprocess
from tolbot.model import patterns
from tolbot.model.device_specs import CPU, CUDA, DEVICES
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.results import Machine
from tolbot.numerics.formats import HF32, TF32
from tolbot.protocol.requirements import why_triton_is_opaque

Status = Literal["ok", "warning", "failed", "skipped"]
Outcome = tuple[Status, str]

_RUNS = 3
_OPERATORS: dict[str, probes.Multiply] = {"matmul": torch.matmul, "convolution": probes.as_convolution}
# The values that each flag may have, on the devices that report it.
_WANTED_FLAGS: dict[str, tuple[object, ...]] = {
    "deterministic_algorithms": (True,),
    "mkldnn.deterministic": (True,),
    "cudnn.deterministic": (True,),
    "cudnn.benchmark": (False,),
    **{name: values for spec in DEVICES.values() for name, values in spec.environment.items()},
}


class Probe(Struct, frozen=True):
    """The result of one of `tolbot doctor`'s tests."""

    name: str
    status: Status
    detail: str


class Checkup(Struct, frozen=True):
    """The report of `tolbot doctor`. Its verdict is "fail" if any probe failed."""

    verdict: Literal["pass", "fail"]
    machine: Machine
    probes: list[Probe]


def run_checkup(device: Device, mode: Mode = "strict", chip: str | None = None) -> Checkup:
    """Runs all probes on a runner meant for `mode`. Both precisions are tried, since a test may ask for either."""
    device.configure(mode)
    machine = device.describe()
    found = [
        _probe("device", partial(_chip, machine, chip)),
        _probe("driver", partial(_driver, machine)),
        _probe("repeatability", partial(_repeatability, device)),
        _probe("known answer", partial(_known_answer, device)),
        _probe("flags", partial(_flags, device, mode)),
        _probe("compiler", partial(_compiler, device)),
        _probe("Triton kernels", _triton),
    ]
    reduced = _reduced_format(device)
    found += [_probe(f"{reduced} off: {name}", partial(_full_precision, device, name)) for name in _OPERATORS]
    found += [_probe(f"{reduced} on: {name}", partial(_reduced_precision, device, name, mode)) for name in _OPERATORS]
    return Checkup("fail" if any(probe.status == "failed" for probe in found) else "pass", machine, found)


def reduced_mode(device: Device) -> Mode:
    """Returns the mode in which this device uses TF32 or HF32, real or emulated."""
    return "emulated-tf32" if device.spec is CPU else "tf32"


def _reduced_format(device: Device) -> str:
    return f"{'emulated ' * (device.spec is CPU)}{device.spec.reduced_format}"


def _probe(name: str, measure: Callable[[], Outcome]) -> Probe:
    try:
        return Probe(name, *measure())
    except RuntimeError as error:
        return Probe(name, "failed", f"{type(error).__name__}: {first_line(error)}. Check that torch suits the driver.")


def _chip(machine: Machine, wanted: str | None) -> Outcome:
    if wanted is not None and not patterns.matches(wanted.lower(), machine.chip):
        return "failed", f"{machine.name} is chip {machine.chip}, not {wanted}. Correct --chip, or use another machine."
    return "ok", f"{machine.name}, chip {machine.chip}, torch {machine.torch}"


def _driver(machine: Machine) -> Outcome:
    spec = DEVICES[machine.device]
    if spec.toolkit is None:
        return "skipped", "a CPU needs none"
    if spec is CUDA and torch.version.hip:  # The kernel's own AMD driver has no version.
        return "ok", f"{machine.driver or 'amdgpu'}, ROCm {torch.version.hip}"
    toolkit = f"{spec.toolkit.upper()} {getattr(machine, spec.toolkit) or 'unknown'}"
    if machine.driver is None:
        return "warning", f"version unknown, {toolkit}. {spec.driver_remedy}, so that results record it."
    return "ok", f"{machine.driver}, {toolkit}"


def _repeatability(device: Device) -> Outcome:
    if differing := probes.unrepeatable_results(device, _RUNS):
        return "failed", f"runs from one seed differ in: {', '.join(differing)}. Check the driver and the hardware."
    return "ok", f"{_RUNS} runs from one seed agree in every bit"


def _known_answer(device: Device) -> Outcome:
    for name in "float32", "float16", "bfloat16":
        if wrong := probes.wrong_elements(device, getattr(torch, name)):
            return "failed", f"an exact {name} matmul is wrong in {wrong} element(s). Take this runner out of service."
    return "ok", "matmul is exact in float32, float16 and bfloat16"


def _flags(device: Device, mode: Mode) -> Outcome:
    """Checks the flags. It runs after the workloads, so it also sees a flag that a library resets when it starts."""
    flags = device.flags()
    wrong = [f"{name} is {value}" for name, value in flags.items() if value not in _WANTED_FLAGS.get(name, (value,))]
    for operator, reduced in zip(_OPERATORS, device.reduced_precision(), strict=True):
        if reduced != (mode != "strict"):
            wrong.append(f"{_reduced_format(device)} is {'on' if reduced else 'off'} for {operator}")
    if wrong:
        return "failed", f"in mode {mode}, {', '.join(wrong)}. Look for a plugin or a sitecustomize that sets them."
    return "ok", f"read back as mode {mode} sets them"


def _compiler(device: Device) -> Outcome:
    if reason := device.why_cannot_compile():
        return "warning", f"torch.compile will fail: {reason}"
    return "ok", "what torch.compile needs is installed"


def triton_distributions() -> dict[str, str]:
    """Returns the version of each distribution that wrote the `triton` in use, such as triton-ascend or flagtree."""
    spec = find_spec("triton")
    return {
        found.name: found.version
        for found in distributions()
        if spec
        and str(found.locate_file("triton/__init__.py")) == spec.origin
        and any(line.startswith("triton/__init__.py,") for line in (found.read_text("RECORD") or "").splitlines())
    }


def _triton() -> Outcome:
    """Goes by the version that Triton itself gives, as diagnosis does. A fork's distribution may have another."""
    if find_spec("triton") is None:
        return "skipped", "Triton is not installed"
    # The self-test must be the first to import it in this process, since that fixes whether it is interpreted.
    version, error = probe_in_subprocess(_import_triton, tuple[str, str])
    if error:
        return "warning", f"Triton is installed, but `import triton` fails: {error}. Reinstall it."
    if why := why_triton_is_opaque(version):
        names = ", ".join(" ".join(found) for found in triton_distributions().items())
        return "warning", (
            f"will be opaque, since {why}{f' (from {names})' * bool(names)}. A bug in one that is below about ten "
            "times its rounding error may pass for rounding. Use a supported release if your device has one."
        )
    return "ok", f"are traced under Triton {version}"


def _import_triton() -> tuple[str, str]:
    """Returns Triton's version, and the error if importing it fails."""
    try:
        return str(import_module("triton").__version__), ""
    except Exception as error:
        return "", f"{type(error).__name__}: {first_line(error)}"


def _full_precision(device: Device, operator: str) -> Outcome:
    """Checks that `operator` keeps every float32 mantissa bit in mode strict."""
    device.configure("strict")
    bits = probes.mantissa_bits(device, _OPERATORS[operator])
    if bits < probes.FLOAT32_BITS:
        return "failed", f"keeps {bits} of 23 mantissa bits. Look for a library setting that overrides the flags."
    return "ok", "keeps all 23 mantissa bits"


def _reduced_precision(device: Device, operator: str, mode: Mode) -> Outcome:
    """Checks that `operator` keeps as many mantissa bits as TF32 or HF32 has, when that is turned on."""
    try:
        device.configure(reduced_mode(device))
    except InputError as error:
        return "skipped", str(error)
    bits = probes.mantissa_bits(device, _OPERATORS[operator])
    if bits + 1 in (TF32.bits, HF32.bits):
        return "ok", f"keeps {bits} mantissa bits"
    # A convolution library may choose a float32 algorithm although it is allowed a faster one.
    harmless = mode == "strict" or (operator == "convolution" and bits == probes.FLOAT32_BITS)
    return "warning" if harmless else "failed", f"keeps {bits} mantissa bits, not 10 or 11: the flag is not obeyed."
