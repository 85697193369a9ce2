"""PyTorch's real flags, with a double for the calls that need a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tolbot.devices.cuda import CudaDevice, chip_of
from tolbot.devices.select import mode_in_force, select_device
from tolbot.model.errors import InputError, NothingMeasuredError


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", major=8, started=False, seed=None, allocated=[3, 4])
    gpu.allocator = "native"

    def properties(device=None):
        gpu.started = True
        return gpu

    doubles = {
        "is_available": lambda: True,
        "is_initialized": lambda: gpu.started,
        "get_allocator_backend": lambda: gpu.allocator,
        "current_device": lambda: 0,
        "device_count": lambda: 2,
        "get_device_properties": properties,
        "manual_seed_all": lambda seed: setattr(gpu, "seed", seed),
        "memory_stats_as_nested_dict": lambda index: {"allocation": {"all": {"allocated": gpu.allocated[index]}}},
    }
    for name, double in doubles.items():
        monkeypatch.setattr(torch.cuda, name, double)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    return gpu


def install_nvidia_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA A100 80GB PCIe MIG 3g.40gb", "a100"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("Tesla V100-SXM2-16GB", "v100"),
        ("NVIDIA GeForce RTX 4070 Ti", "rtx4070ti"),
        ("NVIDIA RTX A6000", "rtxa6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("", "unknown"),
    ],
)
def test_chip_names(name, chip):
    assert chip_of(name) == chip


def test_looking_changes_no_flag_and_the_defaults_of_an_a100_are_tf32(gpu):
    before = CudaDevice().flags()

    device = select_device("auto")

    assert (device.name, device.allocations(), gpu.started) == ("cuda", 0, False)
    assert device.reduced_precision() == (False, True)
    assert mode_in_force(device) == "tf32"
    assert device.describe().flags == before
    assert not gpu.started


@pytest.mark.parametrize(("mode", "allowed"), [("strict", False), ("tf32", True)])
def test_results_carry_the_versions_and_the_flags_as_read_back(gpu, tmp_path, mode, allowed):
    install_nvidia_smi(tmp_path, "echo 580.65.06; echo 580.65.06")
    torch.backends.cudnn.benchmark = True
    device = select_device("cuda")

    device.configure(mode)

    machine = device.describe()
    assert (machine.chip, machine.driver, machine.cuda) == ("a100", "580.65.06", "13.0")
    assert machine.flags["cudnn.allow_tf32"] is machine.flags["cuda.matmul.allow_tf32"] is allowed
    assert (machine.flags["cudnn.deterministic"], machine.flags["cudnn.benchmark"]) == (True, False)
    assert machine.flags["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert mode_in_force(device) == mode


@pytest.mark.parametrize("script", [None, "echo Failed to initialize NVML; exit 18"])
def test_a_missing_or_failing_nvidia_smi_leaves_the_driver_unknown(gpu, tmp_path, script):
    if script:
        install_nvidia_smi(tmp_path, script)

    assert CudaDevice().describe().driver is None


def test_flags_set_through_the_new_api_are_seen_where_the_legacy_getter_raises(gpu):
    device = CudaDevice()
    device.configure("strict")

    torch.backends.cuda.matmul.fp32_precision = "tf32"

    assert device.flags()["cuda.matmul.allow_tf32"] is True
    assert device.reduced_precision() == (True, False)


def test_without_cudnn_a_convolution_follows_the_matmul_flag(gpu):
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert mode_in_force(CudaDevice()) == "strict"


def test_a_chip_without_tf32_is_strict_whatever_the_flags_say(gpu):
    gpu.name, gpu.major = "Tesla V100-SXM2-16GB", 7

    assert mode_in_force(CudaDevice()) == "strict"
    with pytest.raises(InputError, match="V100-SXM2-16GB has no TF32"):
        CudaDevice().configure("tf32")


def test_nvidias_override_is_not_mistaken_for_tf32(gpu, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")

    assert mode_in_force(CudaDevice()) == "strict"
    with pytest.raises(InputError, match="NVIDIA_TF32_OVERRIDE=0 keeps TF32 off"):
        CudaDevice().configure("tf32")


def test_emulation_is_refused(gpu):
    with pytest.raises(InputError, match="Add --device cpu"):
        CudaDevice().configure("emulated-tf32")


def test_seeds_and_allocations_cover_every_gpu_and_the_host(gpu):
    gpu.started = True
    before = CudaDevice().allocations()
    gpu.allocated = [4, 6]

    CudaDevice().seed(11)

    assert (gpu.seed, torch.initial_seed(), CudaDevice().allocations() - before) == (11, 11, 3)


def test_a_gpu_whose_allocator_keeps_no_count_is_in_use_once_it_has_started(gpu):
    gpu.allocator, device = "cudaMallocAsync", CudaDevice()
    assert device.allocations() == device.allocations()

    gpu.started = True
    assert device.allocations() < device.allocations()


def test_a_cuda_build_under_transfer_to_npu_is_no_gpu(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu.contrib.transfer_to_npu", gpu)

    assert "--device npu" in CudaDevice().why_unavailable()


@pytest.mark.parametrize(
    ("built", "visible", "remedy"),
    [(False, None, "Install a CUDA build"), (True, "", "CUDA_VISIBLE_DEVICES=''"), (True, None, "nvidia-smi")],
)
def test_an_absent_gpu_is_never_replaced_by_the_cpu(monkeypatch, built, visible, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    with pytest.raises(NothingMeasuredError, match=remedy):
        select_device("cuda")


def test_under_rocm_the_driver_and_the_advice_are_amds(gpu, monkeypatch, tmp_path):
    install_nvidia_smi(tmp_path, "echo 580.1")
    (tmp_path / "version").write_text("6.14.14\n")
    monkeypatch.setattr("tolbot.devices.cuda._AMD_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    gpu.name, gpu.gcnArchName = "AMD Instinct MI300X", "gfx942:sramecc+:xnack-"

    machine = CudaDevice().describe()
    assert (machine.device, machine.chip, machine.driver) == ("cuda", "mi300x", "6.14.14")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "`amd-smi list`" in CudaDevice().why_unavailable()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "7")
    assert "HIP_VISIBLE_DEVICES='7'" in CudaDevice().why_unavailable()
