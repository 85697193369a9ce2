"""The inputs of a verdict.

They are stored in the query of the status's link, so one request shows whether the verdict is still current.
"""

import hashlib
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from msgspec import Struct

from tolbot.github.api.objects import Status


class StatusInputs(Struct, frozen=True, omit_defaults=True):
    """What a status was computed from, mostly as fingerprints. The verdict does not depend on a field that is empty."""

    # How far the head's run had come, and whether it had further to go.
    run: str
    open: bool = False
    # The name of the base branch.
    into: str = ""
    # The base's commit, and which of its results had arrived.
    base: str = ""
    arrived: str = ""
    # The grants that a pass depends on.
    approvals: str = ""
    # The base's settings, and whether the pull request is a draft.
    terms: str = ""
    # The base's tolerances.json, where the pull request changes its own.
    entries: str = ""
    # On a branch's commit: the run that was judged.
    judged: int = 0

    def add_to_link(self, link: str | None) -> str | None:
        """Returns `link` with these inputs as its query."""
        return link and urlsplit(link)._replace(query=urlencode(msgspec.to_builtins(self))).geturl()


def inputs_of(status: Status | None) -> StatusInputs | None:
    """Reads the inputs from a status's link. Returns None for a status that an earlier release, or anyone else, set."""
    try:
        query = urlsplit(status.target_url or "").query if status else ""
        return msgspec.convert(dict(parse_qsl(query)), StatusInputs, strict=False)
    except (msgspec.ValidationError, ValueError):
        return None


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:8]
