"""The shadow on real hardware, with values that travel between the CPU and the device."""

import pytest

from support.project import Project
from support.samples import findings_by_name
from tolbot.devices.select import select_device
from tolbot.model.errors import NothingMeasuredError

SUITE = """
    import os, torch

    def against_the_cpu(scale):
        a, b = torch.randn(64, 256), torch.randn(256, 64)
        device = os.environ["TOLBOT_DEVICE"]
        out = (a.half().to(device) @ b.half().to(device) * scale).cpu()
        torch.testing.assert_close(out, a @ b, atol=1e-5, rtol=0, check_dtype=False)

    def test_rounding(): against_the_cpu(1.0)
    def test_logic(): against_the_cpu(1.02)
"""


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("cuda", "npu"))])
def test_a_device_against_the_cpu(tmp_path, device):
    try:
        select_device(device)
    except NothingMeasuredError as error:
        pytest.skip(str(error))
    project = Project(tmp_path, {"test_a.py": SUITE})
    project.tolbot("run", "--device", device, "--out", "results.json")
    found = {name: finding for name, (finding,) in findings_by_name(project.report()).items()}
    assert (found["test_logic"]["cause"], found["test_rounding"]["suggestion"]["device"]) == ("logic", device)
