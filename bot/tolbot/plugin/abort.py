"""Ends a pytest session over an error of tolbot's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest

from tolbot.model.errors import TolbotError
from tolbot.tensors.internals.compatibility import using_private_apis


@contextmanager
def stopping_pytest(tell: Callable[[TolbotError], None] = lambda _: None) -> Iterator[None]:
    """pytest prints a traceback for any error but its own."""
    try:
        with using_private_apis():
            yield
    except TolbotError as error:
        tell(error)
        raise pytest.UsageError(error.shown()) from None
