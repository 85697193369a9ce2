"""Decides which pull requests are not measured.

The plan job asks in order to skip the jobs. The reporter doesn't trust it, and asks again.
"""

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
    """A reason not to measure, as the status's state and description.

    A draft is yet to be measured, so it is pending.
    """

    PATHS = "success", "Not measured: no file that matters to accuracy has changed"
    DRAFT = "pending", "Not measured until it is ready for review"


def why_skipped(client: Client, pull: Pull, settings: Settings) -> Skip | None:
    """Returns why the pull request is not measured, or None if it is. `settings` are the base branch's."""
    if (settings.paths, settings.paths_ignore) != (Settings().paths, ()) and not _changes_relevant_file(
        client, pull, settings
    ):
        return Skip.PATHS
    return Skip.DRAFT if pull.draft and settings.skip_drafts else None


def _changes_relevant_file(client: Client, pull: Pull, settings: Settings) -> bool:
    """Returns whether the pull request changes, or may change, a file that the path filters or tolbot care about."""
    comparison, project = client.compare(pull.base.ref, pull.head.sha), client.project
    if comparison is None or len(comparison.files) >= MOST_FILES:
        return True
    tolbot_files = project.path(FILE_NAME), project.path("pyproject.toml"), project.workflow_path()
    names = (name for file in comparison.files for name in (file.filename, file.previous_filename) if name)
    return any(
        name in tolbot_files or (_matches_any(settings.paths, name) and not _matches_any(settings.paths_ignore, name))
        for name in names
    )


def _matches_any(patterns: Iterable[str], name: str) -> bool:
    """Returns whether a pattern matches the path.

    `*` crosses folders. As in GitHub's own filters, `**/` may also stand for no folder.
    """
    return any(matches(pattern, name) or matches(pattern.replace("**/", ""), name) for pattern in patterns)
