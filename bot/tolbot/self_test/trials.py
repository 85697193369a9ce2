"""Runs each kernel under the shadow, and compares its verdict with the known answer."""

import os
import traceback
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Literal

import torch
from msgspec import Struct
from torch.testing import assert_close

from tolbot.devices.base import Device
from tolbot.devices.doctor import Status, reduced_mode
from tolbot.devices.subprocess_probe import first_line
from tolbot.model.causes import Cause
from tolbot.model.device_specs import CPU
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.protocol.verdict import Verdict
from tolbot.self_test.kernels import Family, Function, compiled_family, eager_families
from tolbot.shadow.direct import diagnose
from tolbot.tensors.dtypes import name_of


class Trial(Struct, kw_only=True):
    """The result of diagnosing one kernel in one mode and dtype, or the reason why some kernels were not run."""

    name: str
    mode: Mode | None = None
    dtype: str | None = None
    kernel: Literal["right", "wrong"] | None = None
    status: Status
    detail: str
    # The verdicts on the result and on a gradient. A check that passed has none.
    verdicts: list[Verdict] = []
    traceback: str | None = None


def run_trials(device: Device) -> Iterator[Trial]:
    """Yields a trial for each kernel, dtype and mode. It stops early if the device stops working."""
    families = eager_families(device.name)
    if cannot_compile := device.why_cannot_compile():
        yield Trial(name="torch.compile", status="skipped", detail=cannot_compile)
    else:
        families.append(compiled_family())
    if find_spec("triton") and (device.spec is CPU or not cannot_compile):
        if device.spec is CPU:
            os.environ["TRITON_INTERPRET"] = "1"
        from tolbot.self_test.triton_kernels import triton_families

        families += triton_families(interpreted=device.spec is CPU)
    else:
        yield Trial(name="Triton", status="skipped", detail="it is not installed for this device.")
    for mode in "strict", reduced_mode(device):
        try:
            device.configure(mode)
        except InputError as error:
            yield Trial(name="all kernels", mode=mode, status="skipped", detail=str(error))
            continue
        for family in families:
            for dtype, is_right in product(family.dtypes, (True, False)):
                yield _trial(device, mode, family, dtype, is_right)
                if failure := device.failure():
                    yield Trial(name="the other kernels", status="failed", detail=f"the device has stopped: {failure}.")
                    return


def _trial(device: Device, mode: Mode, family: Family, dtype: torch.dtype, is_right: bool) -> Trial:
    kind: Literal["right", "wrong"] = "right" if is_right else "wrong"
    trial = partial(Trial, name=family.name, mode=mode, dtype=name_of(dtype), kernel=kind)
    device.seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            verdicts = diagnose(partial(_compare, family, getattr(family, kind), dtype, device.name), device=device)
    except Exception as error:  # The vendor's libraries and compilers may raise anything.
        detail = f"it did not run ({type(error).__name__}: {first_line(error)})."
        return trial(status="failed", detail=detail, traceback=traceback.format_exc())
    status, detail = _grade_right_kernel(verdicts) if is_right else _grade_wrong_kernel(verdicts)
    return trial(status=status, detail=detail, verdicts=verdicts)


def _compare(family: Family, kernel: Function, dtype: torch.dtype, device: str) -> None:
    """Compares the kernel with its float64 reference at zero tolerance, so that any error gets a verdict."""
    inputs = [torch.randn(shape, device="cpu").to(dtype) for shape in family.shapes]
    device_inputs, float64_inputs = [x.to(device, copy=True) for x in inputs], [x.double() for x in inputs]
    device_inputs[-1].requires_grad_(family.backward)
    float64_inputs[-1].requires_grad_(family.backward)
    result, reference = kernel(*device_inputs), (family.reference or family.right)(*float64_inputs)
    assert_close(result.cpu(), reference, atol=0, rtol=0, check_dtype=False)
    if family.backward:
        grad_output = torch.randn(result.shape, device="cpu").to(dtype)
        (gradient,) = torch.autograd.grad(result, device_inputs[-1], grad_output.to(device))
        (reference_gradient,) = torch.autograd.grad(reference, float64_inputs[-1], grad_output.double())
        assert_close(gradient.cpu(), reference_gradient, atol=0, rtol=0, check_dtype=False)


def _grade_right_kernel(verdicts: list[Verdict]) -> tuple[Status, str]:
    """Returns the status and detail for a correct kernel, whose verdicts must all be rounding."""
    if unexpected := next((verdict for verdict in verdicts if not verdict.cause.is_rounding), None):
        return "failed", f"should be rounding, and is {unexpected.cause}. {unexpected.explanation}"
    return "ok", "rounding" if verdicts else "exact"


def _grade_wrong_kernel(verdicts: list[Verdict]) -> tuple[Status, str]:
    """Returns the status and detail for a faulty kernel. Each fault shows in the result, which is compared first."""
    if not verdicts or verdicts[0].cause.is_rounding:
        return "failed", f"its fault was missed. {verdicts[0].explanation if verdicts else 'The check passed.'}"
    if verdicts[0].cause is Cause.UNVERIFIED:
        return "warning", f"its fault gets no tolerance, but is not named. {verdicts[0].explanation}"
    return "ok", verdicts[0].cause
