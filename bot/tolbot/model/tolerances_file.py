"""Reads and writes `tolerances.json`."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tolbot.model import files
from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.located_json import LocatedJson
from tolbot.model.schema import first_violation, refuse_newer
from tolbot.model.tolerances import FILE_NAME, Tolerances, sort_key

VERSION = 1
MAX_BYTES = 64 << 20
# Finding the line of every key takes about a second for this much.
_SKIM_BYTES = 4 << 20


class _Version(msgspec.Struct):
    tolbot: msgspec.Raw


class _Outline(msgspec.Struct, forbid_unknown_fields=True):
    tolbot: float
    entries: list[Entry]
    schema: str = msgspec.field(default="", name="$schema")


def parse_tolerances(data: bytes, source: str = FILE_NAME) -> Tolerances:
    files.check_size(len(data), source, MAX_BYTES)
    text = files.decode(data, source)
    files.refuse_conflict_markers(text, source)
    if len(data) > _SKIM_BYTES:
        _skim(text, source)
    document = LocatedJson(text, source)
    value = document.value
    if not isinstance(value, dict) or "tolbot" not in value:
        raise _not_a_tolbot_file(source)
    refuse_newer(value["tolbot"], VERSION, f"{source}:{document.line(['tolbot'])}")
    if violation := first_violation("tolerances", value):
        raise document.error(*violation)
    entries = msgspec.convert(value["entries"], list[Entry])
    return Tolerances(entries, source, [document.line(["entries", index]) for index in range(len(entries))])


def _skim(text: str, source: str) -> None:
    """Refuses a large wrong file quickly. The place is then a path or an offset, not a line."""
    version = None
    try:
        version = msgspec.json.decode(text, type=_Version).tolbot
        refuse_newer(msgspec.json.decode(version, type=float), VERSION, source)
        msgspec.json.decode(text, type=_Outline)
    except (msgspec.DecodeError, RecursionError) as error:
        if version is None and isinstance(error, msgspec.ValidationError):
            raise _not_a_tolbot_file(source) from None
        raise InputError(f"{source}: is not a valid tolbot file: {str(error)[:300]}. Correct it there.") from None


def _not_a_tolbot_file(source: str) -> InputError:
    return InputError(f'{source}:1: is not a tolbot file. It should start with {{"tolbot": {VERSION}, "entries": [.')


def load_tolerances(path: Path) -> Tolerances:
    """Reads the file at `path`. A file that doesn't exist has no entries."""
    if not path.exists():
        return Tolerances(source=str(path))
    return parse_tolerances(files.read_bytes(path, MAX_BYTES), str(path))


def dump_tolerances(tolerances: Tolerances, previous: bytes | None = None) -> bytes:
    """Encodes the entries sorted, one field a line, with the `$schema` and line ends of `previous`, a valid file."""
    before = files.decode(previous, tolerances.source) if previous else "{}"
    document: dict[str, Any] = {key: value for key, value in json.loads(before).items() if key == "$schema"}
    document |= {"tolbot": VERSION, "entries": [_entry_to_json(entry) for entry in sorted(tolerances, key=sort_key)]}
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    return (text.replace("\n", "\r\n") if "\r\n" in before else text).encode()


def update_tolerances(path: Path, change: Callable[[Tolerances], Tolerances]) -> Tolerances:
    """Reads, changes and writes the file under a lock, so that two writers lose nothing."""
    from filelock import FileLock

    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:24]
    try:
        with FileLock(Path(tempfile.gettempdir(), f"tolbot-{name}.lock")):
            previous = files.read_bytes(path, MAX_BYTES) if path.exists() else None
            old = Tolerances(source=str(path)) if previous is None else parse_tolerances(previous, str(path))
            new = change(old)
            if sorted(new, key=sort_key) != sorted(old, key=sort_key):
                data = dump_tolerances(new, previous)
                parse_tolerances(data, f"{path} (not written)")
                files.write_atomically(path, data)
            return new
    except OSError as error:
        raise files.cannot_write(path, error) from None


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    """Converts an entry to JSON types, with whole numbers as ints."""

    def tidy(fields: dict[str, Any]) -> dict[str, Any]:
        return {k: int(v) if isinstance(v, float) and v.is_integer() and v < 1e15 else v for k, v in fields.items()}

    fields = tidy(msgspec.to_builtins(entry))
    if entry.replaces:
        fields["replaces"] = tidy(entry.replaces)
    return fields
