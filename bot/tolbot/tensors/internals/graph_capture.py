"""Tells whether a CUDA or NPU graph is being captured."""

import torch


def is_capturing() -> bool:
    """Returns whether the current stream captures. Its kernels then don't run, and waiting for it is an error."""
    for name in ("cuda", "npu"):
        module = vars(torch).get(name)
        try:
            # Asking an uninitialised device would stop forks from using it. Suites without one often mock its module.
            if module and module.is_initialized() is True and module.is_current_stream_capturing() is True:
                return True
        except (AttributeError, RuntimeError):  # It has no graphs, or has stopped working.
            continue
    return False
