"""Explains a failure to load or hook torch and pytest, whose private parts change between releases."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

from tolbot.model.errors import NothingMeasuredError
from tolbot.protocol.requirements import SUPPORTED_TORCH, require_torch

SUPPORTED = f"torch{SUPPORTED_TORCH} and pytest 8.3.4 to 9"


@contextmanager
def using_private_apis() -> Iterator[None]:
    """Turns the errors that an unsupported release causes into a message that names the supported versions."""
    require_torch()
    try:
        yield
    except (ImportError, AttributeError, TypeError, OSError) as error:
        raise NothingMeasuredError(
            f"cannot load or hook {_installed('torch')} with {_installed('pytest')}: {type(error).__name__}: {error}. "
            f"Check that `import torch` works. tolbot supports {SUPPORTED}: install those, or upgrade tolbot."
        ) from None


def _installed(package: str) -> str:
    """Returns the package's name, followed by its version if it is installed."""
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return package
