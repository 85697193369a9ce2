"""Names that the workflows and the bot must agree on."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tolbot.model.errors import InputError
from tolbot.model.setting_values import Target

HOSTED = "ubuntu-latest"
SELF_HOSTED = "self-hosted"
REPORT_MARKER = "<!-- tolbot:report"
# Which of a project's four workflows. The empty string is the one that measures.
WorkflowKind = Literal["", "report", "command", "sweep"]
_FOLDER = re.compile(r"\w+([.-]\w+)*(/\w+([.-]\w+)*)*", re.ASCII)


class Runner(NamedTuple):
    labels: tuple[str, ...]
    # Whether the workflow sets up Python and torch.
    hosted: bool


def runner_of(name: str, target: Target) -> Runner:
    """Returns the runner that a target's jobs ask for.

    Unless `runs-on` says otherwise, a CPU target gets a hosted runner, and any other a self-hosted runner that has the
    target's name as a label.
    """
    labels = target.runs_on or ((HOSTED,) if target.device == "cpu" else (SELF_HOSTED, name))
    is_standard = len(labels) == 1 and labels[0].startswith(("ubuntu-", "macos-", "windows-"))
    return Runner(labels, is_standard if target.hosted is None else target.hosted)


@dataclass(frozen=True)
class ProjectNames:
    """The names of one project's workflows, comment and status.

    A project is the repository's root, or a folder with settings, tolerances, workflows, a comment and a status of its
    own.
    """

    folder: str = ""

    @classmethod
    def from_folder(cls, folder: str, source: str) -> "ProjectNames":
        """Returns the names for `folder`, after validating it. `source` is the option or variable that gave it."""
        if folder and (len(folder) > 100 or not _FOLDER.fullmatch(folder)):
            remedy = "Give its path from the repository's root, in up to 100 letters, digits, `_`, `-`, `.` and `/`."
            raise InputError(f"{source}: {folder[:120]!r} is not a project's folder. {remedy}")
        return cls(folder)

    @property
    def name(self) -> str:
        """Returns the name of the workflow that measures."""
        return f"{self.folder.replace('/', '-')}-accuracy" if self.folder else "accuracy"

    @property
    def status(self) -> str:
        """Returns the context of the commit status on pull requests and merge groups."""
        return f"tolbot/accuracy/{self.folder}".rstrip("/")

    @property
    def marker(self) -> str:
        """Returns the hidden first line by which the bot finds its accuracy comment."""
        return " ".join(filter(None, (REPORT_MARKER, self.folder, "-->")))

    @property
    def title(self) -> str:
        return f"Accuracy of {self.folder}" if self.folder else "Accuracy"

    def branch_status(self, branch: str) -> str:
        """Returns the context of the status on a branch's commits.

        It differs from `status`, since a branch's commit can also be a merge group's, or the head of a pull request.
        """
        return f"{self.status} ({branch})"

    def workflow(self, kind: WorkflowKind = "") -> str:
        return f"{self.name}-{kind}.yml" if kind else f"{self.name}.yml"

    def workflow_path(self, kind: WorkflowKind = "") -> str:
        return f".github/workflows/{self.workflow(kind)}"

    def path(self, file: str) -> str:
        """Returns the path of one of the project's files from the repository's root."""
        return f"{self.folder}/{file}" if self.folder else file
