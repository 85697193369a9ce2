"""Reads what GitHub Actions tells a step through its environment, and writes its outputs, summary and annotations."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from tolbot.github.api.names import ProjectNames
from tolbot.github.api.objects import Branch, Comment
from tolbot.model import files
from tolbot.model.errors import InputError

if TYPE_CHECKING:
    from tolbot.github.api.client import Client

MAX_EVENT_BYTES = 32 << 20
# GitHub takes 1 MiB from a step, and a sweep writes several reports.
SUMMARY_BYTES = 300_000


class EventIssue(Struct):
    number: int
    pull_request: dict[str, object] | None = None


class EventPull(Struct):
    number: int
    base: Branch | None = None


class EventRun(Struct):
    id: int


class Event(Struct):
    """The parts of any event's payload that the bot reads."""

    action: str | None = None
    schedule: str | None = None
    workflow_run: EventRun | None = None
    pull_request: EventPull | None = None
    issue: EventIssue | None = None
    comment: Comment | None = None


def require(name: str, remedy: str = "GitHub Actions sets it; elsewhere, set it yourself.") -> str:
    """Returns an environment variable's value. Raises an error that ends with `remedy` if it is not set."""
    if value := os.environ.get(name, "").strip():
        return value
    raise InputError(f"{name}: is not set. {remedy}")


def connect() -> "Client":
    """Returns a client for the repository, token and API address that the environment names."""
    from tolbot.github.api.client import Client

    name = require("GITHUB_REPOSITORY", "Set it to OWNER/NAME.")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise InputError(f"GITHUB_REPOSITORY: {name!r} is not OWNER/NAME. Correct it.")
    token = require("GITHUB_TOKEN", "In a workflow, give the step `env: GITHUB_TOKEN: ${{ github.token }}`.")
    api_url = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
    if not re.fullmatch(r"https?://[^/\s]+\S*", api_url):
        raise InputError(f"GITHUB_API_URL: {api_url!r} is not an http or https address. Correct it.")
    return Client.with_token(api_url, name, token, project())


def project() -> ProjectNames:
    return ProjectNames.from_folder(os.environ.get("TOLBOT_PROJECT", ""), "TOLBOT_PROJECT")


def app_credentials() -> tuple[str, str] | None:
    """Returns the GitHub App's ID and private key, or None if no App is set up."""
    if not os.environ.get("TOLBOT_APP_ID"):
        return None
    return require("TOLBOT_APP_ID"), require("TOLBOT_APP_PRIVATE_KEY", "Add the secret, or remove TOLBOT_APP_ID.")


def event() -> Event:
    """Returns the event that started the workflow, or an empty one outside Actions."""
    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        return Event()
    text = files.decode(files.read_bytes(Path(path), MAX_EVENT_BYTES), path)
    try:
        return msgspec.json.decode(text, type=Event)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not a GitHub event: {error}. Check GITHUB_EVENT_PATH.") from None


def this_run_url() -> str | None:
    server, name, run = (os.environ.get(f"GITHUB_{part}") for part in ("SERVER_URL", "REPOSITORY", "RUN_ID"))
    return f"{server}/{name}/actions/runs/{run}" if server and name and run else None


def add_summary(markdown: str) -> None:
    """Appends to the job summary. GitHub drops a summary that is too long, so text that doesn't fit is left out."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if path and (os.path.getsize(path) if os.path.exists(path) else 0) + len(markdown.encode()) < 1_000_000:
        _append(Path(path), f"{markdown}\n")


def set_output(name: str, value: str) -> None:
    if path := os.environ.get("GITHUB_OUTPUT"):
        _append(Path(path), f"{name}={value}\n")


def annotate(level: str, message: str, **properties: object) -> None:
    """Prints the workflow command that creates an annotation."""
    listed = ",".join(
        f"{name}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    print(f"::{level} {listed}::{_escape(message[:4000])}")


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise files.cannot_write(path, error) from None
