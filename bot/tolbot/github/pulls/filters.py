"""Which pull requests need no hardware. The plan job asks so as to skip, and the reporter asks again for itself."""

from collections.abc import Iterable
from enum import Enum

from tolbot.github.api.client import Client
from tolbot.github.api.objects import Pull
from tolbot.model.patterns import matches
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME

# A comparison lists no more files than this.
MOST_FILES = 300


class Skip(Enum):
    """The status's state and description. A draft has yet to be measured, so it doesn't pass."""

    PATHS = "success", "Not measured: no file that matters to accuracy has changed"
    DRAFT = "pending", "Not measured until it is ready for review"


def why_skipped(client: Client, pull: Pull, settings: Settings) -> Skip | None:
    """`settings` are the base branch's."""
    if (settings.paths, settings.paths_ignore) != (Settings().paths, ()) and not _matters(client, pull, settings):
        return Skip.PATHS
    return Skip.DRAFT if pull.draft and settings.skip_drafts else None


def _matters(client: Client, pull: Pull, settings: Settings) -> bool:
    comparison, project = client.compare(pull.base.ref, pull.head.sha), client.project
    if comparison is None or len(comparison.files) >= MOST_FILES:
        return True
    own = project.path(FILE_NAME), project.path("pyproject.toml"), project.workflow_path()
    names = (name for file in comparison.files for name in (file.filename, file.previous_filename) if name)
    return any(name in own or (_any(settings.paths, name) and not _any(settings.paths_ignore, name)) for name in names)


def _any(patterns: Iterable[str], name: str) -> bool:
    """`*` crosses folders. As in GitHub's own filters, `**/` may also stand for no folder."""
    return any(matches(pattern, name) or matches(pattern.replace("**/", ""), name) for pattern in patterns)
