"""A torch_npu that does not load. `on_device/` has the cases for one that does."""

import sys

import pytest

from tolbot.devices.select import select_device
from tolbot.model.errors import NothingMeasuredError


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("raise ModuleNotFoundError(name='torch_npu')", "torch_npu is not installed"),
        ("raise ImportError('libhccl.so: cannot open shared object file')", r"libhccl\.so.*set_env\.sh"),
        ("import a_dependency_of_cann", "does not load: No module named 'a_dependency_of_cann'"),
    ],
)
def test_a_torch_npu_that_does_not_load_is_explained(monkeypatch, tmp_path, source, remedy):
    (tmp_path / "torch_npu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)

    with pytest.raises(NothingMeasuredError, match=remedy):
        select_device("npu")
