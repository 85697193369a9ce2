import json

import pytest

from support.device import DeviceProject, needs_the_device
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


def self_test(project, device, **options):
    done = project.tolbot("doctor", "--device", device, "--self-test", **options)
    return done, json.loads((project.root / "tolbot-self-test.json").read_text())


def test_the_self_test_passes_on_a_sound_machine(tmp_path, device):
    done, report = self_test(Project(tmp_path), device)

    assert (done.returncode, report["verdict"]) == (0, "pass"), done.stdout
    assert "nanobind" not in done.stderr, "Triton's objects outlive the process"
    ran = [trial for trial in report["trials"] if trial["status"] == "ok"]
    assert {"LSTM", "dropout", "Triton dot"} <= {trial["name"] for trial in ran}
    assert {trial["detail"] for trial in ran if trial["kernel"] == "wrong"} <= {"logic", "excess"}
    assert report["versions"]["torch"].partition("+")[0] == report["machine"]["torch"].partition("+")[0]


@needs_the_device
def test_the_self_test_names_a_fault_that_the_probes_miss(tmp_path):
    done, report = self_test(DeviceProject(tmp_path), "npu", env={"TEST_DEVICE_FAULT": "native_layer_norm"})

    assert (done.returncode, report["verdict"]) == (1, "fail")
    assert "keeps 11 mantissa bits" in done.stdout
    assert len({(trial["mode"], trial["dtype"]) for trial in report["trials"] if trial["status"] == "ok"}) == 6
    assert "failed" not in {probe["status"] for probe in report["probes"]}
    assert {trial["name"] for trial in report["trials"] if trial["status"] == "failed"} == {"layer norm"}
    assert "failed   layer norm, right kernel, float32, strict: should be rounding, and is excess." in done.stdout


@pytest.mark.parametrize(
    ("options", "words"), [(["--out", "a.json"], "Add --self-test"), (["--self-test", "--out", "."], "Name a file")]
)
def test_a_report_that_cannot_be_written_is_exit_2(tmp_path, options, words):
    done = Project(tmp_path).tolbot("doctor", "--device", "cpu", *options)

    assert done.returncode == 2 and words in done.stderr
