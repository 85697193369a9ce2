"""Each probe must fail on a machine that has its fault. The faults are real ones, put into the CPU."""

import itertools
import sys

import msgspec
import pytest
import torch

from tolbot.devices import flags, tf32
from tolbot.devices.cpu import CpuDevice
from tolbot.devices.doctor import run_checkup
from tolbot.model.errors import InputError


def troubles(checkup):
    return {probe.name: probe.status for probe in checkup.probes if probe.status in ("failed", "warning")}


@pytest.fixture(autouse=True)
def a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", sys.executable)


class StuckAt(CpuDevice):
    """Computes in one mode, while its flags claim whichever was asked for."""

    def __init__(self, real_mode):
        self.real_mode = real_mode

    def configure(self, mode):
        super().configure(self.real_mode)
        self.claimed = mode != "strict"

    def reduced_precision(self):
        return self.claimed, self.claimed


def test_tf32_that_stays_on_fails():
    checkup = run_checkup(StuckAt("emulated-tf32"))

    assert checkup.verdict == "fail"
    assert troubles(checkup) == {"emulated TF32 off: matmul": "failed", "emulated TF32 off: convolution": "failed"}


@pytest.mark.parametrize(
    ("mode", "verdict", "status"), [("strict", "pass", "warning"), ("emulated-tf32", "fail", "failed")]
)
def test_tf32_that_stays_off_fails_only_a_runner_that_needs_it(mode, verdict, status):
    checkup = run_checkup(StuckAt("strict"), mode)

    assert checkup.verdict == verdict
    assert troubles(checkup) == {"emulated TF32 on: matmul": status, "emulated TF32 on: convolution": "warning"}


def test_bfloat16_in_place_of_tf32_fails(monkeypatch):
    monkeypatch.setattr(tf32, "truncate", lambda tensor: tensor.bfloat16().float())

    checkup = run_checkup(CpuDevice(), "emulated-tf32")

    assert checkup.verdict == "fail"
    assert checkup.probes[-1].detail.startswith("keeps 7 mantissa bits")


def test_a_chip_without_tf32_skips_those_probes():
    class Old(CpuDevice):
        def configure(self, mode):
            if mode != "strict":
                raise InputError("has no TF32")
            super().configure(mode)

    checkup = run_checkup(Old())

    assert (checkup.verdict, [probe.status for probe in checkup.probes[-2:]]) == ("pass", ["skipped", "skipped"])


def test_a_flag_that_is_reset_later_fails():
    class Resetting(CpuDevice):
        def seed(self, seed):
            super().seed(seed)
            torch._C._set_deterministic_algorithms(False)

    assert troubles(run_checkup(Resetting())) == {"flags": "failed"}


def test_a_precision_flag_that_does_not_hold_fails(monkeypatch):
    monkeypatch.setattr(flags, "tf32_allowed", lambda: (True, False))

    assert troubles(run_checkup(CpuDevice(), "emulated-tf32"))["flags"] == "failed"


def test_one_bit_of_difference_between_runs_fails(monkeypatch):
    real, calls = torch.Tensor.index_add, itertools.count()

    def racy(*args):
        result = real(*args)
        result.view(torch.int32)[0, 0] ^= next(calls) == 2
        return result

    monkeypatch.setattr(torch.Tensor, "index_add", racy)

    checkup = run_checkup(CpuDevice())

    assert troubles(checkup) == {"repeatability": "failed"}
    assert "differ in: index_add." in checkup.probes[2].detail


def test_a_missing_compiler_is_a_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")

    assert troubles(run_checkup(CpuDevice())) == {"compiler": "warning"}


def drop_last_term(left, right):
    return torch.mm(left[:, :-1], right[:-1])


def no_kernel(left, right):
    raise RuntimeError("no kernel image is available\nand a long trace")


@pytest.mark.parametrize(
    ("kernel", "detail"), [(drop_last_term, "bfloat16 matmul is wrong"), (no_kernel, "available.")]
)
def test_a_broken_bfloat16_matmul_fails_and_the_other_probes_still_run(monkeypatch, kernel, detail):
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda a, b: (kernel if a.dtype == torch.bfloat16 else torch.mm)(a, b)
    )

    checkup = run_checkup(CpuDevice())

    assert troubles(checkup) == {"known answer": "failed"}
    assert detail in checkup.probes[3].detail


@pytest.mark.parametrize(
    ("chip", "driver", "expected"),
    [("A100", "580.65.06", {}), ("a1*", None, {"driver": "warning"}), ("h100", "580.65.06", {"device": "failed"})],
)
def test_the_chip_and_the_driver(chip, driver, expected):
    class Labelled(CpuDevice):
        def describe(self):
            return msgspec.structs.replace(super().describe(), device="cuda", chip="a100", driver=driver)

    assert troubles(run_checkup(Labelled(), chip=chip)) == expected


def detail_of(checkup, name):
    return next(probe.detail for probe in checkup.probes if probe.name == name)


def test_rocm_is_not_told_to_find_nvidia_smi(monkeypatch):
    class Amd(CpuDevice):
        def describe(self):
            return msgspec.structs.replace(super().describe(), device="cuda", chip="mi300x")

    monkeypatch.setattr(torch.version, "hip", "7.0.2")

    checkup = run_checkup(Amd())

    assert (troubles(checkup), detail_of(checkup, "driver")) == ({}, "amdgpu, ROCm 7.0.2")


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("__version__ = '3.2.0'", "warning", "opaque, since tolbot is not tested with Triton 3.2.0, only with 3.5 to"),
        ("__version__ = '3.50.0'", "warning", "(from flagtree 0.4.1)"),
        ("__version__ = '3.6.0+git1'", None, "are traced under Triton 3.6.0+git1"),
        ("import libcann", "warning", "`import triton` fails: ModuleNotFoundError: No module named 'libcann'"),
    ],
)
def test_a_triton_under_another_name_is_judged_by_its_own_version(monkeypatch, tmp_path, source, status, words):
    for name, text in {
        "triton/__init__.py": source,
        "flagtree-0.4.1.dist-info/METADATA": "Name: flagtree\nVersion: 0.4.1\n",
        "flagtree-0.4.1.dist-info/RECORD": "triton/__init__.py,,\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)

    checkup = run_checkup(CpuDevice())

    assert troubles(checkup).get("Triton kernels") == status
    assert words in detail_of(checkup, "Triton kernels")
