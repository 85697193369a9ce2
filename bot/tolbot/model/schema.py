"""Loads the published JSON Schemas, and describes their violations in plain words."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.resources import files
from typing import Any

from tolbot.model.errors import InputError
from tolbot.model.located_json import JsonPath


def load_schema(name: str) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads((files("tolbot.model") / "schemas" / f"{name}.schema.json").read_bytes())
    return schema


def first_violation(name: str, value: object) -> tuple[JsonPath, str] | None:
    """Returns the path and a message for the first place where `value` violates the named schema, or None."""
    from jsonschema import Draft202012Validator

    error: Any = next(Draft202012Validator(load_schema(name)).iter_errors(value), None)
    if error is None:
        return None
    path, rule, shown = tuple(error.absolute_path), error.validator_value, json.dumps(error.instance)[:60]
    if isinstance(error.instance, dict) and error.schema.get("additionalProperties") is False:
        # A misspelt key also makes the right one missing; the misspelling is the better thing to name.
        known = error.schema["properties"]
        if unknown := [key for key in error.instance if key not in known]:
            return (*path, unknown[0]), f"unknown key. {did_you_mean(unknown[0], known)}"
    match error.validator:
        case "required" | "dependentRequired":
            return path, f"{error.message}. Add it."
        case "type":
            return path, f"{shown} is not of type {rule}. Give a value of that type."
        case "minimum":
            return path, f"{shown} is too small. Give a number of at least {rule}."
        case "exclusiveMinimum":
            return path, f"{shown} is too small. Give a number above {rule}."
        case "enum":
            return path, f"{shown} is not allowed. {did_you_mean(str(error.instance), rule)}"
        case "oneOf":
            return path, error.schema["description"]
    return path, f"{shown} is not allowed. {error.schema.get('description', error.message[:200])}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known word, or lists them all if none is close."""
    choices = [choice for choice in known if not choice.startswith("$")]
    close = get_close_matches(word[:60].lower(), choices, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(choices)}."


def refuse_newer(version: object, newest: int, place: str) -> None:
    """Raises an `InputError` if a file's format version is newer than this release reads."""
    if isinstance(version, int | float) and version > newest:
        raise InputError(
            f"{place}: has format version {version}, but this tolbot reads up to {newest}. Upgrade tolbot."
        )
