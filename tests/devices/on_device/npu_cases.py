"""`NpuDevice` and the rest of tolbot, in a process that has the test device."""

import pytest
import torch
from torch.testing import assert_close
from torch_npu import npu

import tolbot
from tolbot.compiler.inductor import inductor_setting
from tolbot.devices.npu import NpuDevice
from tolbot.devices.select import mode_in_force, select_device
from tolbot.model.errors import InputError, NothingMeasuredError
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape import storages


@pytest.fixture(autouse=True)
def the_vendors_defaults(monkeypatch):
    for owner, name, value in (
        (npu.matmul, "allow_hf32", False),
        (npu.matmul, "cube_math_type", None),
        (npu.conv, "allow_hf32", True),
        (npu, "options", {}),
    ):
        monkeypatch.setattr(owner, name, value)


def test_setting_it_up_does_not_start_it():
    """It comes first, since nothing stops the device again."""
    device = select_device("auto")
    assert (device.name, device.reduced_precision()) == ("npu", (False, True))

    device.configure("strict")
    device.seed(1)
    device.release_memory()

    assert (device.describe().chip, device.allocations(), device.failure()) == ("ascend910b3", 0, None)
    assert not npu.is_initialized()


def test_auto_prefers_cuda(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    assert select_device("auto").name == "cuda"


def test_an_absent_npu_is_never_replaced_by_the_cpu(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(npu, "device_count", lambda: 0)

    assert select_device("auto").name == "cpu"
    with pytest.raises(NothingMeasuredError, match="npu-smi info"):
        select_device("npu")


@pytest.mark.parametrize(("mode", "allowed"), [("strict", False), ("tf32", True)])
@pytest.mark.parametrize("cube_math", [None, *npu.CubeMathType])
def test_a_mode_holds_whatever_was_set_before(monkeypatch, mode, allowed, cube_math):
    monkeypatch.setattr(npu.utils, "get_cann_version", lambda component: {"CANN": "9.1.0"}.get(component, ""))
    npu.matmul.cube_math_type, device = cube_math, NpuDevice()

    device.configure(mode)

    machine, nearly_one = device.describe(), torch.full((1, 1), 1 + 2**-20, device="npu")
    assert (machine.name, machine.driver, machine.cann) == ("Ascend910B3", None, "9.1.0")
    assert machine.flags["npu.matmul.allow_hf32"] is machine.flags["npu.conv.allow_hf32"] is allowed
    assert (mode_in_force(device), nearly_one.mm(nearly_one).item() == 1) == (mode, allowed)


@pytest.mark.parametrize(
    ("soc", "has_hf32"), [("Ascend910B", False), ("Ascend310P3", False), ("Ascend910B1", True), ("Ascend950PR", True)]
)
def test_generations_are_told_apart_and_the_old_ones_keep_float32(monkeypatch, soc, has_hf32):
    monkeypatch.setattr(npu, "soc", soc)
    device = NpuDevice()
    assert (device.describe().chip, mode_in_force(device) == "tf32") == (soc.lower(), has_hf32)

    device.configure("strict")

    assert npu.options == ({} if has_hf32 else {"ACL_PRECISION_MODE": "must_keep_origin_dtype"})


@pytest.mark.parametrize(("mode", "message"), [("tf32", "Ascend910B has no HF32"), ("emulated-tf32", "CPU only")])
def test_a_mode_that_the_chip_cannot_run_is_refused(monkeypatch, mode, message):
    monkeypatch.setattr(npu, "soc", "Ascend910B")

    with pytest.raises(InputError, match=message):
        NpuDevice().configure(mode)


def test_a_seed_covers_the_npu_and_the_host():
    def draws():
        NpuDevice().seed(11)
        return torch.rand(4).tolist(), torch.rand(4, device="npu").tolist()

    assert draws() == draws()


def test_use_is_seen_though_each_test_resets_the_count_and_allocates_alike():
    counts = []
    for _ in range(3):
        npu.reset_accumulated_memory_stats()
        torch.ones(1, device="npu")
        counts.append(NpuDevice().allocations())
    npu.reset_accumulated_memory_stats()

    assert counts[0] < counts[1] < counts[2] == NpuDevice().allocations()


def test_the_vendors_backend_does_not_undo_a_fallback():
    from torch._inductor.decomposition import decompositions
    from torch_npu.utils._dynamo import register_inductor_npu

    with tolbot.fall_back("aten.erfc.default"):
        register_inductor_npu()
        assert torch.ops.aten.erfc.default not in decompositions

    register_inductor_npu.cache_clear()
    exec(inductor_setting(["aten.erfc.default"]))
    register_inductor_npu()
    assert torch.ops.aten.erfc.default not in decompositions


@pytest.mark.parametrize(("factor", "cause"), [(1.0, "rounding"), (1.02, "logic")])
def test_a_storage_in_a_private_format_is_recorded_by_its_values(monkeypatch, factor, cause):
    """The test device has no such format, so a flat read is made to come out in another order."""
    usual = storages.flat_view
    monkeypatch.setattr(storages, "flat_view", lambda tensor: usual(tensor) if tensor.is_cpu else usual(tensor).flip(0))

    def case():
        x = torch.randn(8, 8).half()
        assert_close((x.npu().T.exp() * factor).cpu().float(), x.T.float().exp())

    (verdict,) = diagnose(case, device=NpuDevice())

    assert verdict.cause == cause, verdict.explanation
