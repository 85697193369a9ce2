"""Reads one log or JUnit file, whichever it is."""

from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tolbot.model.errors import InputError
from tolbot.triage.logs.clean import blocks
from tolbot.triage.logs.decode import text_pieces
from tolbot.triage.logs.junit import is_junit, read_junit
from tolbot.triage.logs.logged import Log
from tolbot.triage.logs.scan import scan


def read_log(stream: BinaryIO, source: str) -> Log:
    rest = text_pieces(stream, source)
    head = next(rest, "")
    pieces = chain([head], rest)
    if head.lstrip().startswith('{"tolbot_results"'):
        raise InputError(f"{source}: is a results file, not a log. Give it to `tolbot check`.")
    return read_junit(pieces, source) if is_junit(head) else scan(blocks(pieces), source)


def load_log(path: Path) -> Log:
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Name a log file, or `-` for a pipe.") from None
    with stream:
        return read_log(stream, str(path).encode(errors="replace").decode())
