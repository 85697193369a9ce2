"""Reads `[tool.tolbot]` in `pyproject.toml`. Every setting has a default."""

import re
import tomllib
from pathlib import Path
from typing import Any, get_args

import msgspec

from tolbot.model import files
from tolbot.model.device_specs import DeviceName
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError
from tolbot.model.schema import did_you_mean
from tolbot.model.setting_values import Settings, Target, TargetName
from tolbot.model.tolerances import FILE_NAME

__all__ = ["MAX_BYTES", "Settings", "Target", "TargetName", "find_root", "load_settings", "parse_settings"]

MAX_BYTES = 1 << 20
# The time and memory that `tomllib` takes grow with the square of a key's parts.
_MOST_PARTS = 32
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_PARTS}}}""")


def find_root(start: Path) -> Path:
    """Returns the nearest folder at or above `start` with `tolerances.json` or a project's marker, else `start`."""
    markers = (FILE_NAME, "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
    return next((f for f in (start, *start.parents) if any((f / name).exists() for name in markers)), start)


def load_settings(root: Path) -> Settings:
    path = root / "pyproject.toml"
    return parse_settings(files.read_bytes(path, MAX_BYTES), str(path)) if path.is_file() else Settings()


def parse_settings(data: bytes, source: str = "pyproject.toml") -> Settings:
    files.check_size(len(data), source, MAX_BYTES)
    text = files.decode(data, source)
    files.refuse_conflict_markers(text, source)
    if long := _LONG_KEY.search(text):
        line = text.count("\n", 0, long.start()) + 1
        raise InputError(f"{source}:{line}: has a key of more than {_MOST_PARTS} dotted parts. Shorten it.")
    try:
        tool = tomllib.loads(text).get("tool", {})
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: is not valid TOML: {error}. Correct it there.") from None
    table = tool.get("tolbot", {}) if isinstance(tool, dict) else {}
    try:
        return msgspec.convert(table, Settings)
    except msgspec.ValidationError as error:
        target = _first_bad_target(table["targets"]) if "at `$.targets[...]" in str(error) else None
        raise _explain(str(error), text, source, target) from None


def _first_bad_target(targets: dict[str, Any]) -> str | None:
    """Returns the name of the first target that is not valid. msgspec's messages leave a dict's keys out."""
    for name, target in targets.items():
        try:
            msgspec.convert(target, Target)
        except msgspec.ValidationError:
            return name
    return None


def _explain(message: str, text: str, source: str, target: str | None) -> InputError:
    """Turns msgspec's validation message into an error that names the setting, its line and a remedy."""
    problem, _, path = message.partition(" - at ")
    if unknown := re.search(r"unknown field `(.*)`", problem):
        key = unknown[1]
        table: Any = Target if "targets" in path else Settings
        problem = f"unknown setting. {did_you_mean(key, table.__struct_encode_fields__)}"
    else:
        key = ["tolbot", *re.findall(r"\.([\w-]+)", path)][-1]
        choices = {"device": get_args(DeviceName), "mode": get_args(Mode)}.get(key)
        problem += f" (use one of: {', '.join(choices)})" if choices else ""
        problem = f"{problem}. Correct it, or remove it to use the default."
    start = re.search(r"^[ \t[]*(?:tool\W+)?tolbot\W*[].=]", text, re.MULTILINE)
    keys = [key] if target is None else ["targets", target] + [key] * (key != "targets")
    at = start.start() if start else 0
    for part in keys:
        # In a table's header or as a key, not as a value: a target is often named after its device.
        name = rf"[^#\n]*?(?<![\w-]){re.escape(part)}['\"]?[ \t]*"
        found = re.compile(rf"^(?:[ \t]*\[{name}\]|{name}[.=])", re.MULTILINE).search(text, at)
        at = found.start() if found else at
    line = text.count("\n", 0, at) + 1
    return InputError(f"{source}:{line} ([tool.tolbot] {'.'.join(keys)}): {problem}")
