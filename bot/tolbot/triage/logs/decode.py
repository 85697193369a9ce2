"""Decodes a log to text, a piece at a time, whatever its compression and encoding."""

import io
import json
from collections.abc import Iterator
from typing import BinaryIO, cast

from xopen import xopen

from tolbot.model.errors import InputError

PIECE = 1 << 20


def text_pieces(stream: BinaryIO, source: str) -> Iterator[str]:
    try:
        # A second buffer waits for its fill, so a slow pipe shows as many first bytes as a file does.
        packed = io.BufferedReader(cast(io.RawIOBase, stream))
        data = io.BufferedReader(cast(io.RawIOBase, xopen(packed, "rb", threads=0)))
        # A log that was rotated while open starts with a hole, which says nothing of its encoding.
        head = data.peek()
        encoding = json.detect_encoding(head.lstrip(b"\0") if head.startswith(bytes(4)) else head)
        text = io.TextIOWrapper(data, encoding, errors="replace", newline="")
        while piece := text.read(PIECE):
            yield piece
    except Exception as error:  # The decompressors' errors have no other base in common.
        problem = getattr(error, "strerror", None) or error
        raise InputError(f"{source}: cannot be read: {problem}. Check the file, or download it again.") from None
