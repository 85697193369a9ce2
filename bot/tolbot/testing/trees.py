"""Names the values inside nested results."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

Path = tuple[object, ...]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each tensor, array and number with its path of keys, fields and positions.

    Other objects, such as caches, are skipped.
    """
    if isinstance(value, Number) or hasattr(value, "dtype"):
        yield path, value
        return
    for step, item in _items(value):
        yield from leaves(item, (*path, step))


def format_path(path: Path) -> str:
    """Formats a path as subscripts, such as `['grad'][0]`."""
    return "".join(f"[{step!r}]" for step in path)


def _items(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif dataclasses.is_dataclass(value):
        yield from ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, list | tuple):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)
