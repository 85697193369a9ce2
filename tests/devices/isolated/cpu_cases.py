import os
import platform
import sys

import pytest
import torch

from support.project import Project
from tolbot.devices.cpu import CpuDevice
from tolbot.devices.select import mode_in_force, select_device
from tolbot.model.errors import InputError, NothingMeasuredError


def test_an_operator_with_no_deterministic_kernel_warns_and_does_not_fail():
    CpuDevice().configure("strict")

    with pytest.warns(UserWarning, match="put_ does not have a deterministic"):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert not torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize(("mode", "allowed"), [("strict", False), ("emulated-tf32", True)])
def test_the_mode_wins_over_what_a_conftest_set_and_both_apis_stay_readable(mode, allowed):
    torch.set_float32_matmul_precision("medium")
    torch.backends.fp32_precision = "tf32"
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    device = CpuDevice()

    device.configure(mode)

    assert mode_in_force(device) == mode
    assert torch.backends.cudnn.allow_tf32 is torch.backends.cuda.matmul.allow_tf32 is allowed
    assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
    assert device.flags()["mkldnn.matmul.fp32_precision"] == device.flags()["mkldnn.conv.fp32_precision"] == "ieee"


def test_it_configures_after_the_flags_are_frozen_and_leaves_inductor_to_the_environment(tmp_path):
    script = """if True:
        import sys, torch
        from tolbot.devices.cpu import CpuDevice
        torch.backends.disable_global_flags()
        CpuDevice().configure("strict")
        print(torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32, "torch._inductor" in sys.modules)
        import torch._inductor.config
        print(torch.__version__ < "2.10" or torch._inductor.config.deterministic)  # 2.9 has no such mode.
    """
    done = Project(tmp_path).python("-c", script, env=dict(os.environ))

    assert done.stdout.split() == ["True", "False", "False", "True"], done.stderr


def test_the_default_tf32_flag_means_nothing_on_a_cpu():
    assert torch.backends.cudnn.allow_tf32
    assert mode_in_force(CpuDevice()) == "strict"


def test_real_tf32_is_refused_with_the_alternative():
    with pytest.raises(InputError, match="Use --mode emulated-tf32"):
        CpuDevice().configure("tf32")


def test_a_seed_gives_the_numbers_of_manual_seed():
    CpuDevice().seed(2**63 + 5)
    drawn = torch.rand(4)
    torch.manual_seed(2**63 + 5)

    assert torch.equal(drawn, torch.rand(4))


@pytest.mark.parametrize(("reported", "chip"), [("AMD64", "x86_64"), ("arm64", "aarch64"), ("aarch64", "aarch64")])
def test_an_architecture_has_one_name_on_every_system(monkeypatch, reported, chip):
    monkeypatch.setattr(platform, "machine", lambda: reported)

    assert CpuDevice().describe().chip == chip


def test_a_mistyped_device_is_bad_usage():
    with pytest.raises(InputError, match='Did you mean "cuda"'):
        select_device("cuda:0")


def test_without_torch_nothing_can_be_measured(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    with pytest.raises(NothingMeasuredError, match="PyTorch is not installed"):
        select_device("auto")
