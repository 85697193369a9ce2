"""Merges three versions of `tolerances.json` by entry."""

import json
from typing import Any, NamedTuple

from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.tolerances import Tolerances, sort_key
from tolbot.model.tolerances_file import VERSION, dump_tolerances, parse_tolerances


class Conflict(NamedTuple):
    """One scope that both branches changed. None means that a branch removed the entry."""

    ours: Entry | None
    theirs: Entry | None


class Merged(NamedTuple):
    """The outcome of a merge: the file's text, and whatever a person still has to resolve."""

    # With git's markers around each conflict, and around nothing else.
    text: str
    conflicts: list[Conflict]
    # Why entries of the two branches cannot be in one file, though their scopes differ.
    tie: str | None


class _Version:
    """One version of the file, with each entry and its JSON under the entry's sort key."""

    def __init__(self, data: bytes | None, source: str) -> None:
        tolerances = Tolerances() if data is None else parse_tolerances(data, source)
        document = json.loads(dump_tolerances(tolerances, data))
        ordered = sorted(tolerances, key=sort_key)
        self.schema: str | None = document.get("$schema")
        self.entries = {sort_key(entry): entry for entry in ordered}
        self.as_json: dict[tuple[str, ...], Any] = dict(zip(self.entries, document["entries"], strict=True))


def merge_tolerances(base: bytes | None, ours: bytes | None, theirs: bytes | None, name: str) -> Merged:
    """Merges our and their changes since `base`, entry by entry. None stands for a version without the file."""
    sides = ((base, "the merge base"), (ours, "our side"), (theirs, "their side"))
    old, mine, other = (_Version(data, f"{name} on {side}") for data, side in sides)
    rows, conflicts = [], []
    for key in sorted(mine.entries.keys() | other.entries.keys()):
        base_entry, our_entry, their_entry = (version.entries.get(key) for version in (old, mine, other))
        if our_entry == their_entry or base_entry in (our_entry, their_entry):
            taken = (other if our_entry == base_entry else mine).as_json.get(key)
            rows += [[taken]] if taken else []
        else:
            rows.append([mine.as_json.get(key), other.as_json.get(key)])
            conflicts.append(Conflict(our_entry, their_entry))
    text = _render(other.schema if mine.schema == old.schema else mine.schema, rows)
    try:
        if not conflicts:
            parse_tolerances(text.encode(), name)
    except InputError as error:
        return Merged(text, [], str(error))
    return Merged(text, conflicts, None)


def _render(schema: str | None, rows: list[list[Any]]) -> str:
    """Returns the merged file's text. A row holds one entry, or the two versions of a conflict.

    The commas are right whichever version of each conflict is kept, since a row that cannot come out empty goes last.
    """
    if never_empty := [index for index, row in enumerate(rows) if all(row)]:
        rows.append(rows.pop(never_empty[-1]))
    lines = []
    for row in rows:
        comma = "" if row is rows[-1] else ","
        texts = [["    " + _dump(entry).replace("\n", "\n    ") + comma] if entry else [] for entry in row]
        lines += texts[0] if len(row) == 1 else ["<<<<<<< ours", *texts[0], "=======", *texts[1], ">>>>>>> theirs"]
    empty = _dump({**({} if schema is None else {"$schema": schema}), "tolbot": VERSION, "entries": []})
    return "\n".join([empty.removesuffix("]\n}"), *lines, "  ]\n}\n"]) if lines else f"{empty}\n"


def _dump(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
