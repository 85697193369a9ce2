import json

import pytest

from support.project import Project
from tolbot.devices.select import select_device
from tolbot.model.errors import NothingMeasuredError

ACCELERATORS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")]
ON_HARDWARE = """
    import sys, torch
    from tolbot.devices.select import mode_in_force, select_device

    device = select_device(sys.argv[1])
    device.configure("strict")
    assert mode_in_force(device) == "strict"
    before = device.allocations()
    tensor = torch.ones(8, device=device.name)
    assert device.allocations() > before
    assert (tensor.double().dtype == torch.float64) == device.spec.has_float64
    assert torch._C._dispatch_keys(tensor).has(getattr(torch._C.DispatchKey, device.spec.dispatch_key))
    assert device.describe().chip in device.describe().name.lower().replace(" ", "").replace("-", "")
"""


@pytest.fixture(params=["cpu", *ACCELERATORS])
def device(request):
    try:
        return select_device(request.param).name
    except NothingMeasuredError as error:
        pytest.skip(str(error))


def test_a_sound_machine_is_fit(tmp_path, device):
    done = Project(tmp_path).tolbot("doctor", "--device", device, "--format", "json")

    checkup = json.loads(done.stdout)
    assert (done.returncode, checkup["verdict"], checkup["machine"]["device"]) == (0, "pass", device), checkup
    assert [probe["detail"] for probe in checkup["probes"] if " off" in probe["name"]] == [
        "keeps all 23 mantissa bits"
    ] * 2


def test_the_device_keeps_the_protocols_promises(tmp_path, device):
    done = Project(tmp_path, {"promises.py": ON_HARDWARE}).python("promises.py", device)

    assert done.returncode == 0, done.stderr


def test_the_wrong_chip_is_exit_1(tmp_path):
    done = Project(tmp_path).tolbot("doctor", "--device", "cpu", "--mode", "emulated-tf32", "--chip", "a100")

    assert done.returncode == 1
    assert done.stdout.startswith("failed   device")
    assert done.stdout.count("keeps 10 mantissa bits") == 2
    assert done.stdout.endswith("This runner is not fit for cpu, mode emulated-tf32.\n")


def test_an_absent_device_is_exit_3(tmp_path):
    done = Project(tmp_path).tolbot("doctor", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})

    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.startswith("tolbot: --device cuda: ")
