"""Compiles the backend once for each source and torch, into `.tools/test-device`. Later imports only load it."""

import hashlib
import os
import tempfile
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("backend.cpp")
_CACHE = Path(os.environ.get("TEST_DEVICE_CACHE") or _SOURCE.parents[4] / ".tools" / "test-device")


def load() -> None:
    library = _CACHE / f"{hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]}.so"
    if library.exists() or not _compile(library):
        torch.ops.load_library(library)


def _compile(library: Path) -> bool:
    """Compiling also loads it. False if another process was first."""
    from filelock import FileLock
    from torch.utils import cpp_extension

    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "lock"), tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        if library.exists():
            return False
        cpp_extension.load("test_device", [str(_SOURCE)], ["-O0"], build_directory=folder, is_python_module=False)
        Path(folder, "test_device.so").rename(library)
    return True
