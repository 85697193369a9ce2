"""Reads files however an editor saved them, and writes them so that a failure loses nothing."""

import io
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tolbot.model.errors import InputError

_CHUNK_BYTES = 1 << 20
_CONFLICT = re.compile(r"^(?:<{7}|>{7}|={7})(?: .*)?\r?$", re.MULTILINE)


def read_bytes(path: Path, limit: int, *, check_start: Callable[[bytes], None] = lambda _: None) -> bytes:
    """Reads a file of at most `limit` bytes. `check_start` may refuse a large one by its first bytes alone."""
    data = io.BytesIO()
    try:
        with path.open("rb") as file:
            check_size(os.fstat(file.fileno()).st_size, str(path), limit)
            while chunk := file.read(_CHUNK_BYTES):
                if not data.tell() and len(chunk) == _CHUNK_BYTES:
                    check_start(chunk)
                data.write(chunk)
                check_size(data.tell(), str(path), limit)
            return data.getvalue()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    except MemoryError:
        raise InputError(
            f"{path}: does not fit in memory. Check that it is the right file, or raise the limit on memory."
        ) from None


def check_size(size: int, source: str, limit: int) -> None:
    if size > limit:
        raise InputError(f"{source}: is larger than the limit of {limit >> 20} MiB. Check that it is the right file.")


def decode(data: bytes, source: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `source` names the file in an error."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None


def refuse_conflict_markers(text: str, source: str) -> None:
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise InputError(f"{source}:{line}: has a merge conflict marker. Finish the merge, then try again.")


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces the file in one step, keeping its permissions and any symbolic link to it."""
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        raise InputError(f"{path}: is not a regular file. Name a file to write.")
    draft = real.with_name(f".{real.name}.{os.getpid()}.tmp")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path}: cannot be written: {error.strerror}. What it held is kept; check the folder's space and permissions."
    )
