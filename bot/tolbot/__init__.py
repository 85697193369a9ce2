"""Tells rounding from bugs in PyTorch tests, and proposes scoped tolerances with evidence."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tolbot.testing.accurate import assert_accurate
    from tolbot.testing.cannot_check import CannotCheckError
    from tolbot.testing.fallbacks import fall_back
    from tolbot.testing.metrics import record_metric
    from tolbot.testing.models import check_model

__all__ = ["CannotCheckError", "assert_accurate", "check_model", "fall_back", "record_metric"]
__version__ = "0.1.0"

# Imported on first use, since most of them need torch.
_HOMES = {
    "assert_accurate": "accurate",
    "CannotCheckError": "cannot_check",
    "check_model": "models",
    "fall_back": "fallbacks",
    "record_metric": "metrics",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tolbot' has no attribute {name!r}")
    return getattr(import_module(f"tolbot.testing.{_HOMES[name]}"), name)
