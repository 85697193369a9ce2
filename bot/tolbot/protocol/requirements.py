"""The releases of torch and Triton that tolbot supports, and the check that torch is installed."""

from importlib.util import find_spec

from tolbot.model.errors import NothingMeasuredError

SUPPORTED_TORCH = ">=2.9,<2.17"
# Under any other Triton, kernels are opaque: a hook that misses there could give wrong numbers without any error.
_TRITON_MINORS = range(5, 10)
SUPPORTED_TRITON = f">=3.{_TRITON_MINORS.start},<3.{_TRITON_MINORS.stop}"


def why_triton_is_opaque(version: str) -> str | None:
    """Returns why kernels are not traced under this `triton.__version__`, or None if they are."""
    tested = [f"3.{minor}" for minor in _TRITON_MINORS]
    if ".".join(version.split(".")[:2]) in tested:
        return None
    return f"tolbot is not tested with Triton {version}, only with {tested[0]} to {tested[-1]}"


def require_torch() -> None:
    if find_spec("torch") is None:
        raise NothingMeasuredError(
            f"PyTorch is not installed. Install your vendor's build of torch{SUPPORTED_TORCH}, or `pip install torch`."
        )
