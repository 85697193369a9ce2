"""An accelerator that tolbot doesn't know: the test device's backend, under another name."""

import pytest

from support.device import needs_the_device
from support.project import REPOSITORY, Project
from support.samples import by_name

pytestmark = needs_the_device

# Like a vendor's package, it loads before any conftest file.
BACKEND = f"""
    import runpy, types, torch

    runpy.run_path({str(REPOSITORY / "tests/devices/device/torch_npu/_build.py")!r})["load"]()
    torch.utils.rename_privateuse1_backend("acme")
    acme = types.ModuleType("acme")
    acme.is_available, acme.device_count, acme.current_device = lambda: True, lambda: 1, lambda: 0
    acme.manual_seed_all, acme._is_in_bad_fork = lambda seed: None, lambda: False
    torch._register_device_module("acme", acme)
"""
CONFTEST = """
    import pytest, torch

    DEVICE = "acme" if torch.acme.is_available() else "cpu"

    @pytest.fixture
    def device():
        return DEVICE
"""
TESTS = """
    import pytest, torch

    def test_picks(device):
        x = torch.ones(4).to(device)
        print("picked", x.device.type)
        torch.testing.assert_close(x.cpu(), torch.ones(4))

    @pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
    def test_asks():
        assert torch.ones(4, device="acme").sum() == 4

    def test_copies_without_asking():
        torch.testing.assert_close(torch.ones(4).to("acme").cpu(), torch.ones(4))

    def test_creates_without_asking():
        torch.testing.assert_close(torch.ones(4, device="acme").cpu(), torch.ones(4))

    def test_has_an_entry():
        torch.testing.assert_close(torch.ones(4), torch.ones(4) + 1e-3)
"""


@pytest.fixture
def project(tmp_path):
    files = {"pytest.ini": "[pytest]\npythonpath = .\naddopts = -p backend\n", "backend.py": BACKEND}
    project = Project(tmp_path, files | {"conftest.py": CONFTEST, "test_it.py": TESTS})
    project.entries({"test": "*::test_has_an_entry", "device": "cpu", "atol": 0.01, "rtol": 0.0})
    return project


def test_auto_is_refused(project):
    done = project.tolbot("run", "--device", "auto", env={"CUDA_VISIBLE_DEVICES": ""})

    assert done.returncode == 3
    assert "accelerator is acme, which tolbot doesn't support. Use --device cpu" in done.stdout + done.stderr


def test_a_run_on_the_cpu_hides_it_and_records_none_of_its_results(project):
    tests = by_name(project.run()[1])

    assert {name: (test.outcome, len(test.checks)) for name, test in tests.items()} == {
        "test_picks": ("passed", 1),
        "test_asks": ("skipped", 0),
        "test_copies_without_asking": ("failed", 0),
        "test_creates_without_asking": ("failed", 0),
        "test_has_an_entry": ("passed", 1),
    }
    assert all("uses acme, which tolbot doesn't support" in one["message"] for one in project.report()["findings"])


def test_plain_pytest_keeps_the_device_and_the_entries(project):
    done = project.pytest("-s")

    assert "5 passed" in done.stdout and "picked acme" in done.stdout, done.stdout
