"""What a pytest process needs, which its parent checks too."""

from importlib.util import find_spec

from tolbot.model.errors import NothingMeasuredError


def require_torch() -> None:
    if find_spec("torch") is None:
        raise NothingMeasuredError(
            "PyTorch is not installed. Install your vendor's build of torch, 2.9 or newer, or `pip install torch`."
        )
