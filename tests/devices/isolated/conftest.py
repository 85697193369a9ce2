import os

import pytest
import torch

from tolbot.devices import flags, tf32
from tolbot.run.environment import environment


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """PyTorch's defaults, in the environment of a run."""
    for name in "NVIDIA_TF32_OVERRIDE", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    for name, value in environment("auto", "strict", 0, os.environ).items():
        monkeypatch.setenv(name, value)
    tf32.emulate(False)
    flags.allow_tf32(False)
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.deterministic = torch.backends.mkldnn.deterministic = False
    torch._C._set_deterministic_algorithms(False)
    torch.manual_seed(0)
