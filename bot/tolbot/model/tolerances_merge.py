"""Merges three versions of `tolerances.json` by entry."""

import json
from typing import Any, NamedTuple

from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.tolerances import Tolerances, sort_key
from tolbot.model.tolerances_file import VERSION, dump_tolerances, parse_tolerances


class Conflict(NamedTuple):
    """One scope that both sides changed. None is a removal."""

    ours: Entry | None
    theirs: Entry | None


class Merged(NamedTuple):
    # With git's markers around each conflict, and around nothing else.
    text: str
    conflicts: list[Conflict]
    # Why entries of the two sides cannot stand together, though their scopes differ.
    tie: str | None


class _Version:
    def __init__(self, data: bytes | None, source: str) -> None:
        tolerances = Tolerances() if data is None else parse_tolerances(data, source)
        document = json.loads(dump_tolerances(tolerances, data))
        ordered = sorted(tolerances, key=sort_key)
        self.schema: str | None = document.get("$schema")
        self.entries = {sort_key(entry): entry for entry in ordered}
        self.plain: dict[tuple[str, ...], Any] = dict(zip(self.entries, document["entries"], strict=True))


def merge_tolerances(base: bytes | None, ours: bytes | None, theirs: bytes | None, name: str) -> Merged:
    """None is a version without the file."""
    sides = ((base, "the merge base"), (ours, "our side"), (theirs, "their side"))
    old, mine, other = (_Version(data, f"{name} on {side}") for data, side in sides)
    rows, conflicts = [], []
    for key in sorted(mine.entries.keys() | other.entries.keys()):
        was, one, two = (version.entries.get(key) for version in (old, mine, other))
        if one == two or was in (one, two):
            taken = (other if one == was else mine).plain.get(key)
            rows += [[taken]] if taken else []
        else:
            rows.append([mine.plain.get(key), other.plain.get(key)])
            conflicts.append(Conflict(one, two))
    text = _render(other.schema if mine.schema == old.schema else mine.schema, rows)
    try:
        if not conflicts:
            parse_tolerances(text.encode(), name)
    except InputError as error:
        return Merged(text, [], str(error))
    return Merged(text, conflicts, None)


def _render(schema: str | None, rows: list[list[Any]]) -> str:
    """Whichever side of each conflict is kept, the commas are right: the last row is one that cannot come out empty."""
    if solid := [index for index, row in enumerate(rows) if all(row)]:
        rows.append(rows.pop(solid[-1]))
    lines = []
    for row in rows:
        comma = "" if row is rows[-1] else ","
        texts = [["    " + _dump(one).replace("\n", "\n    ") + comma] if one else [] for one in row]
        lines += texts[0] if len(row) == 1 else ["<<<<<<< ours", *texts[0], "=======", *texts[1], ">>>>>>> theirs"]
    empty = _dump({**({} if schema is None else {"$schema": schema}), "tolbot": VERSION, "entries": []})
    return "\n".join([empty.removesuffix("]\n}"), *lines, "  ]\n}\n"]) if lines else f"{empty}\n"


def _dump(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
