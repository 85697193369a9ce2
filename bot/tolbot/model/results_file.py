"""Reads and writes results files: one JSON document, one test a line."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tolbot.model import files
from tolbot.model.errors import InputError
from tolbot.model.migrations import migrate
from tolbot.model.results import Results, TestResult
from tolbot.model.schema import refuse_newer

VERSION = 1
MAX_BYTES = 2048 << 20
_END = b"\n]}\n"
_FIRST_KEY = re.compile(r'\s*\{\s*"([^"]*)"')
_REMEDY = "Give a file that `tolbot run --out` wrote."


class _Header(msgspec.Struct):
    tolbot_results: Any = None
    complete: Any = None


def parse_results(data: bytes, source: str) -> Results:
    """Parses, validates and migrates a results file. It recovers the whole lines of a run that was killed mid-write."""
    if json.detect_encoding(data) != "utf-8":
        data = files.decode(data, source).encode()
    try:
        try:
            header = msgspec.json.decode(data, type=_Header)
        except msgspec.DecodeError:
            if not data.startswith(b'{"tolbot_results":1,"complete":false,'):
                raise
            # The run was killed inside a write. Every earlier line is whole.
            data = data[: data.rfind(b"\n")].removesuffix(b",") + _END
            header = msgspec.json.decode(data, type=_Header)
        if header.tolbot_results is None:
            raise InputError(f"{source}: is not a results file. {_REMEDY}")
        refuse_newer(header.tolbot_results, VERSION, source)
        results = msgspec.json.decode(data, type=Results)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: is not a valid results file: {str(error)[:300]}. {_REMEDY}") from None
    migrate(results)
    return results


def load_results(path: Path) -> Results:
    def check_start(data: bytes) -> None:
        first = _FIRST_KEY.match(data.decode(json.detect_encoding(data), "replace"))
        if not first or (
            first[1] not in Results.__struct_fields__ and b"tolbot_results" not in data.replace(b"\0", b"")
        ):
            raise InputError(f"{path}: is not a results file. {_REMEDY}")

    return parse_results(files.read_bytes(path, MAX_BYTES, check_start=check_start), str(path))


def dump_results(results: Results) -> bytes:
    head = msgspec.json.encode(msgspec.structs.replace(results, tests=[])).removesuffix(b"]}")
    return head + _lines(results.tests).removeprefix(b",") + _END


def save_results(path: Path, results: Results) -> None:
    files.write_atomically(path, dump_results(results))


def append_results(path: Path, tests: Iterable[TestResult]) -> None:
    """Adds tests to a saved file in one write, which leaves it a whole JSON document."""
    if not (data := _lines(tests)):
        return
    try:
        with path.open("r+b", buffering=0) as file:
            start = file.seek(0, os.SEEK_END) - len(_END)
            file.seek(start - 1)
            rest = (data.removeprefix(b",") if file.read(1) == b"[" else data) + _END
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.seek(start)
                file.write(_END)
                file.truncate()
                raise
    except OSError as error:
        raise files.cannot_write(path, error) from None


def results_schema() -> dict[str, Any]:
    """Returns the JSON Schema that `parse_results` enforces. The published copy is written from this."""
    schema = msgspec.json.schema(Results)
    schema["$defs"]["Results"]["required"].insert(0, "tolbot_results")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _lines(tests: Iterable[TestResult]) -> bytes:
    """Encodes the tests one a line, each after a comma."""
    return b"".join(b",\n" + msgspec.json.encode(test) for test in tests)
