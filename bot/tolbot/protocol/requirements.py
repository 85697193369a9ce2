"""The check that torch is installed, which both pytest and its parent process make."""

from importlib.util import find_spec

from tolbot.model.errors import NothingMeasuredError


def require_torch() -> None:
    if find_spec("torch") is None:
        raise NothingMeasuredError(
            "PyTorch is not installed. Install your vendor's build of torch, 2.9 or newer, or `pip install torch`."
        )
