"""The test device: a second device in host memory, under a small `torch_npu`. Only child processes load it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support.project import REPOSITORY, Project

_FOLDER = REPOSITORY / "tests" / "devices" / "device"
_MISSING = [name for name in (os.environ.get("CXX", "g++"), "ninja") if not shutil.which(name)]

needs_the_device = pytest.mark.skipif(
    bool(_MISSING) and not os.environ.get("REQUIRE_TEST_DEVICE"),
    reason=f"the test device is compiled with g++ and ninja: install {' and '.join(_MISSING)}",
)


class DeviceProject(Project):
    """A project whose commands find the test device, as `npu`."""

    def python(self, *args, env=None, **options):
        found = {
            "PYTHONPATH": str(_FOLDER),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "",
            "ASCEND_RT_VISIBLE_DEVICES": "0",
        }
        return super().python(*args, env=found | (env or {}), **options)

    def run(self, *args, **options):
        return super().run("--device", "npu", *args, **options)
