"""Reads one log or JUnit file, whichever it is, and refuses what is neither."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tolbot.model.errors import InputError
from tolbot.triage.logs.clean import blocks
from tolbot.triage.logs.decode import text_pieces
from tolbot.triage.logs.junit import is_junit, read_junit
from tolbot.triage.logs.records import Log
from tolbot.triage.logs.scan import scan

# A log may hold binary data. A file in which that outweighs the text by this many characters is refused.
MOST_BINARY = 16 << 20
_SAMPLE = 4096


def read_log(stream: BinaryIO, source: str) -> Log:
    """Reads a text log or JUnit XML from a stream, which may be compressed. `source` names it in errors."""
    rest = _text_only(text_pieces(stream, source), source)
    head = next(rest, "")
    pieces = chain([head], rest)
    if head.startswith(("PK\x03\x04", "7z\ufffd")):
        raise InputError(f"{source}: is an archive. Unpack it and name the logs inside, or pipe one to `-`.")
    if head.lstrip().startswith('{"tolbot_results"'):
        raise InputError(f"{source}: is a results file, not a log. Give it to `tolbot check`.")
    return read_junit(pieces, source) if is_junit(head) else scan(blocks(pieces), source)


def _text_only(pieces: Iterable[str], source: str) -> Iterator[str]:
    """Yields the pieces without NULs and byte order marks, and raises if the file is mostly binary data."""
    excess = 0
    for piece in pieces:
        sample = piece[:_SAMPLE]
        excess += len(piece) if sample.count("\ufffd") + sample.count("\0") > len(sample) / 5 else -len(piece)
        if excess > MOST_BINARY:
            raise InputError(f"{source}: is binary data, not a log. Name the text that the test runner printed.")
        yield piece.replace("\ufeff", "").replace("\0", "")


def load_log(path: Path) -> Log:
    try:
        # Without a name, the content decides how it is unpacked: browsers save `ci.log.gz` already unpacked.
        with os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as stream:
            return read_log(stream, str(path).encode(errors="replace").decode())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Name a log file, or `-` for a pipe.") from None
