"""Holds traffic against GitHub's OpenAPI description, which `make openapi` installs.

Requests are checked in full. The fake answers with only some of an object's fields, so in responses `required` is
not enforced, but every field given must exist in the description and have its type. Error responses are not checked:
the description lists few of them.
"""

import json
import os
from functools import cache

from openapi_schema_validator import OAS30Validator

from support.project import REPOSITORY

DESCRIPTION = REPOSITORY / ".tools/openapi/api.github.com.json"


@cache
def description():
    if DESCRIPTION.exists():
        return json.loads(DESCRIPTION.read_bytes())
    assert not os.environ.get("REQUIRE_OPENAPI"), f"{DESCRIPTION} is absent. Run `make openapi`."
    return None


def check_request(verb, template, query, body):
    if not description():
        return []
    operation = _operation(verb, template)
    parameters = {p["name"]: p["schema"] for p in map(_follow, operation.get("parameters", [])) if p["in"] == "query"}
    problems = [f"unknown parameter {name}" for name in query.keys() - parameters.keys()]
    for name in query.keys() & parameters.keys():
        value = int(query[name]) if parameters[name].get("type") == "integer" else query[name]
        problems += _errors(OAS30Validator(_follow(parameters[name])), value)
    if body is not None or operation.get("requestBody", {}).get("required"):
        problems += _errors(_validator(verb, template, None), body)
    return [f"{verb} {template}: request: {problem}" for problem in problems]


def check_response(verb, template, status, body):
    if not description():
        return []
    if str(status) not in _operation(verb, template)["responses"]:
        return [f"{verb} {template}: has no status {status}"]
    problems = [] if body is None else _errors(_validator(verb, template, status), body)
    return [f"{verb} {template}: response: {problem}" for problem in problems]


def _operation(verb, template):
    return description()["paths"][template][verb.lower()]


def _errors(validator, value):
    return [f"{error.json_path}: {error.message[:300]}" for error in validator.iter_errors(value)]


@cache
def _validator(verb, template, status):
    operation = _operation(verb, template)
    message = _follow(operation["responses"][str(status)] if status else operation["requestBody"])
    return OAS30Validator(_closed(message["content"]["application/json"]["schema"], partial=bool(status)))


def _follow(node):
    while "$ref" in node:
        _, components, kind, name = node["$ref"].split("/")
        node = description()[components][kind][name]
    return node


def _closed(schema, partial):
    """A copy with references written out, in which an unknown field is an error."""
    schema = {key: value for key, value in _follow(schema).items() if key != "discriminator"}
    if schema.get("nullable") and "enum" in schema:  # The description means null to be allowed there.
        schema["enum"] = [*schema["enum"], None]
    parts = [_follow(part) for part in schema.get("allOf", ())]
    if len(parts) > 1:  # Closed one by one, each would refuse the others' fields.
        properties = {name: field for part in parts for name, field in part.get("properties", {}).items()}
        schema = {"properties": properties, "required": [name for part in parts for name in part.get("required", ())]}
    if schema.get("properties"):
        schema["properties"] = {name: _closed(part, partial) for name, part in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _closed(schema[key], partial)
    for key in schema.keys() & {"allOf", "anyOf", "oneOf"}:
        schema[key] = [_closed(part, partial) for part in schema[key]]
    if partial:
        schema.pop("required", None)
        if "oneOf" in schema:  # Without `required`, several alternatives can match.
            schema["anyOf"] = schema.pop("oneOf")
    return schema
