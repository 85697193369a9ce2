"""A double of the part of torch_npu that tolbot calls."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tolbot.devices.npu import NpuDevice
from tolbot.devices.select import mode_in_force, select_device
from tolbot.model.errors import InputError, NothingMeasuredError

SOC_VERSIONS = {"Ascend910B": 104, "Ascend310P3": 202, "Ascend910B1": 220, "Ascend910_9391": 250, "Ascend950PR": 260}


class Hf32Switch:
    """Like the real one, it takes only a bool, ignores other names and reads them as None."""

    def __init__(self, default):
        vars(self)["allow_hf32"] = default

    def __setattr__(self, name, value):
        if name == "allow_hf32":
            if not isinstance(value, bool):
                raise TypeError("allow_hf32 must be a bool")
            vars(self)[name] = value

    def __getattr__(self, name):
        return None


class Npu:
    def __init__(self):
        self.soc, self.count, self.started, self.seed = "Ascend910B1", 2, False, None
        self.matmul, self.conv = Hf32Switch(False), Hf32Switch(True)
        self.versions = {"CANN": "9.1.0", "DRIVER": "25.5.0"}
        self.utils = SimpleNamespace(get_cann_version=lambda module: self.versions.get(module, ""))

    def is_available(self):
        return self.count > 0

    def device_count(self):
        return self.count

    def init(self):
        self.started = True

    def is_initialized(self):
        return self.started

    def get_device_name(self):
        return self.soc if self.started else ""

    def get_soc_version(self):
        self.init()
        return SOC_VERSIONS[self.soc]

    def manual_seed_all(self, seed):
        self.seed = seed

    def memory_stats_as_nested_dict(self, device):
        return {"allocation": {"all": {"allocated": device + 3}}} if self.started else {}


@pytest.fixture
def npu(monkeypatch):
    npu = Npu()
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    monkeypatch.setitem(sys.modules, "torch_npu.npu._backends", npu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return npu


def test_looking_changes_no_flag_and_the_defaults_of_a_910b1_are_hf32(npu):
    device = select_device("auto")

    assert (device.name, device.allocations(), npu.started) == ("npu", 0, False)
    assert device.describe().flags["deterministic_algorithms"] is False
    assert device.reduced_precision() == (False, True)


def test_auto_prefers_cuda_and_falls_back_to_the_cpu(npu, monkeypatch):
    npu.count = 0
    assert select_device("auto").name == "cpu"

    npu.count = 1
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert select_device("auto").name == "cuda"


@pytest.mark.parametrize(("mode", "allowed"), [("strict", False), ("tf32", True)])
def test_results_carry_the_versions_and_the_flags_as_read_back(npu, mode, allowed):
    device = select_device("npu")

    device.configure(mode)

    machine = device.describe()
    assert (machine.name, machine.driver, machine.cann) == ("Ascend910B1", "25.5.0", "9.1.0")
    assert machine.flags["npu.matmul.allow_hf32"] is machine.flags["npu.conv.allow_hf32"] is allowed
    assert (machine.flags["deterministic_algorithms"], machine.flags["HCCL_DETERMINISTIC"]) == (True, "true")
    assert mode_in_force(device) == mode


@pytest.mark.parametrize(
    ("soc", "chip", "mode"),
    [
        ("Ascend910B", "ascend910b", "strict"),
        ("Ascend310P3", "ascend310p3", "strict"),
        ("Ascend910B1", "ascend910b1", "tf32"),
        ("Ascend910_9391", "ascend910_9391", "tf32"),
        ("Ascend950PR", "ascend950pr", "tf32"),
    ],
)
def test_generations_are_told_apart(npu, soc, chip, mode):
    npu.soc = soc

    assert (NpuDevice().describe().chip, mode_in_force(NpuDevice())) == (chip, mode)


@pytest.mark.parametrize(("mode", "message"), [("tf32", "Ascend910B has no HF32"), ("emulated-tf32", "CPU only")])
def test_a_mode_that_the_chip_cannot_run_is_refused(npu, mode, message):
    npu.soc = "Ascend910B"

    with pytest.raises(InputError, match=message):
        NpuDevice().configure(mode)


def test_a_version_that_cann_does_not_give_is_unknown(npu):
    del npu.versions["DRIVER"]

    assert NpuDevice().describe().driver is None


def test_seeds_and_allocations_cover_every_npu_and_the_host(npu):
    npu.init()

    NpuDevice().seed(11)

    assert (npu.seed, torch.initial_seed(), NpuDevice().allocations()) == (11, 11, 7)


def test_an_absent_npu_is_never_replaced_by_the_cpu(npu):
    npu.count = 0

    with pytest.raises(NothingMeasuredError, match="npu-smi info"):
        select_device("npu")


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("raise ModuleNotFoundError(name='torch_npu')", "torch_npu is not installed"),
        ("raise ImportError('libhccl.so: cannot open shared object file')", r"libhccl\.so.*set_env\.sh"),
        ("import a_dependency_of_cann", "does not load: No module named 'a_dependency_of_cann'"),
    ],
)
def test_a_torch_npu_that_does_not_load_is_explained(monkeypatch, tmp_path, source, remedy):
    (tmp_path / "torch_npu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)

    with pytest.raises(NothingMeasuredError, match=remedy):
        select_device("npu")
