"""The cases in `isolated/` change PyTorch's global state, so they get a process of their own.

To run some of them directly: pytest tests/devices/isolated/cuda_cases.py
Those in `on_device/` also need PYTHONPATH=tests/devices/device.
"""

import subprocess
import sys
from pathlib import Path

from support.device import DeviceProject, needs_the_device
from support.project import REPOSITORY


def test_the_cases_that_change_global_state():
    cases = sorted(Path(__file__).with_name("isolated").glob("*_cases.py"))
    assert cases

    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


@needs_the_device
def test_the_cases_on_the_test_device(tmp_path):
    folder = Path(__file__).with_name("on_device")

    done = DeviceProject(tmp_path).pytest("-q", folder / "npu_cases.py", folder / "benchmark_cases.py")

    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
