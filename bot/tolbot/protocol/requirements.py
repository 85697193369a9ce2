"""The releases of torch and Triton that tolbot supports, and the check that torch is installed."""

from importlib.util import find_spec

from tolbot.model.errors import NothingMeasuredError

SUPPORTED_TORCH = ">=2.9,<2.17"
SUPPORTED_TRITON = ">=3.5,<3.10"


def require_torch() -> None:
    if find_spec("torch") is None:
        raise NothingMeasuredError(
            f"PyTorch is not installed. Install your vendor's build of torch{SUPPORTED_TORCH}, or `pip install torch`."
        )
