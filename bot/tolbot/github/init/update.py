"""`tolbot init --update`: brings the workflows that tolbot wrote up to date."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from tolbot.github.api.names import WorkflowKind
from tolbot.github.init import workflows
from tolbot.github.init.scaffold import read_unix
from tolbot.github.init.workflows import Choices
from tolbot.model import files


def previous_choices(root: Path, guess: Choices) -> Choices:
    """Returns the choices that the existing accuracy workflow was written with, or `guess` if there is none."""
    path = root / guess.project.workflow_path()
    return workflows.choices_in(read_unix(path), guess.project, guess) if path.is_file() else guess


def update_workflows(root: Path, before: Choices, after: Choices, *, force: bool) -> Iterator[str]:
    """Rewrites the workflows, and yields the diff and the outcome of each. An edited one is kept unless `force`."""
    wanted = workflows.render(after)
    for kind in get_args(WorkflowKind):
        name = after.project.workflow_path(kind)
        path, new = root / name, wanted[name]
        old = read_unix(path) if path.exists() else None
        if old == new:
            yield f"{name} is up to date."
            continue
        label = "/dev/null" if old is None else f"a/{name}"
        yield from difflib.unified_diff((old or "").splitlines(), new.splitlines(), label, f"b/{name}", lineterm="")
        if old is None or force or workflows.is_unedited(old, kind, before):
            files.write_atomically(path, new.encode())
            yield f"{'Wrote' if old is None else 'Updated'} {name}."
        else:
            yield f"Kept {name}, which has been edited. Make the changes above yourself, or overwrite it with --force."
