"""Ends a pytest session cleanly when tolbot raises an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest

from tolbot.model.errors import TolbotError
from tolbot.tensors.internals.compatibility import using_private_apis


@contextmanager
def abort_on_error(on_error: Callable[[TolbotError], None] = lambda _: None) -> Iterator[None]:
    """Passes a `TolbotError` to `on_error`, then raises it as a `UsageError`, which pytest prints with no traceback."""
    try:
        with using_private_apis():
            yield
    except TolbotError as error:
        on_error(error)
        raise pytest.UsageError(error.for_terminal()) from None
