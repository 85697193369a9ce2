"""Renders the workflows, and reads the choices back from one that tolbot wrote."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from tolbot.github.api.names import ProjectNames, WorkflowKind
from tolbot.github.init.source import HERE, Source
from tolbot.model.errors import InputError
from tolbot.protocol.requirements import SUPPORTED_TORCH, SUPPORTED_TRITON

OLDEST_PYTHON = "3.11"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_STAMP = "# `tolbot init --update` keeps this file up to date, unless you edit it. {}\n"
_SOURCE = re.compile(r'- name: Install tolbot\n +(?:uses: (\./)|(?:uses: |run: .*"git\+)(\S+)@([0-9a-f]{40}))')
_BRANCH = re.compile(r'^    branches: \[("(?:[^"\\]|\\.)*")[],]', re.MULTILINE)
# Earlier releases had the command in `run`.
_INSTALL = re.compile(
    r"- name: Install the project\n(?: +working-directory: .*\n)? +(?:run|env:\n +INSTALL): \|\n +(.*)\n"
)
_ARGUMENTS = re.compile(r"^ +--(.*) \|\| \[ \$\? = 1 \]$", re.MULTILINE)


class Choices(NamedTuple):
    """The values that the workflow templates are filled in with."""

    source: Source
    branch: str
    install: str
    pytest_args: Sequence[str] = ()
    project: ProjectNames = ProjectNames()
    python: str = OLDEST_PYTHON
    # Whether to install Triton beside a CPU build of torch.
    triton: bool = False


def render(choices: Choices) -> dict[str, str]:
    """Returns each workflow's text by path. Each starts with a hash of the rest, which later shows if it was edited."""
    return {choices.project.workflow_path(kind): _stamped(_render(choices, kind)) for kind in get_args(WorkflowKind)}


def choices_in(text: str, project: ProjectNames, guess: Choices) -> Choices:
    """Reads the choices back from the measuring workflow. `guess` supplies whatever an edit has made unreadable."""
    choices = guess._replace(source=source_in(text), project=project)
    text = "".join(line for line in text.splitlines(keepends=True) if "${{" not in line and "\t" not in line)
    with suppress(ValueError):
        if found := _BRANCH.search(text):
            choices = choices._replace(branch=json.loads(found[1]))
        if found := _INSTALL.search(text):
            choices = choices._replace(install=found[1])
        if found := _ARGUMENTS.search(text):
            choices = choices._replace(pytest_args=shlex.split(found[1]))
    return choices


def source_in(text: str) -> Source:
    found = _SOURCE.search(text)
    return Source() if found is None else Source(HERE) if found[1] else Source(found[2], found[3])


def is_unedited(text: str, kind: WorkflowKind, choices: Choices) -> bool:
    """Returns whether a workflow is as tolbot wrote it.

    The first release wrote no hash, so its files are compared with its templates.
    """
    if text == _stamped(text.partition("\n")[2]):
        return True
    return kind != "sweep" and text == _render(choices._replace(source=source_in(text)), kind, "templates/released")


def _stamped(text: str) -> str:
    return _STAMP.format(hashlib.sha256(text.encode()).hexdigest()[:12]) + text


def _render(choices: Choices, kind: WorkflowKind, folder: str = "templates") -> str:
    for text in (choices.branch, choices.install, *choices.pytest_args):
        if "${{" in text or not text.isprintable():
            raise InputError(f"{text!r}: can't be written into a workflow. Leave out `${{{{` and line breaks.")
    # Jinja gets other delimiters, since Actions uses the double braces.
    environment = Environment(
        "<%", "%>", "<<", ">>", "<#", "#>",
        loader=PackageLoader("tolbot.github.init", folder),
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True,
    )  # fmt: skip
    environment.globals.update(cpu_index=CPU_INDEX, torch_range=SUPPORTED_TORCH, triton_range=SUPPORTED_TRITON)
    environment.globals["torch_cap"] = next(bound for bound in SUPPORTED_TORCH.split(",") if bound.startswith("<"))
    environment.filters["quoted"] = json.dumps
    environment.filters["step"] = lambda text: text.strip().replace("\n", "\n      ")
    arguments = "".join(f" {shlex.quote(argument)}" for argument in choices.pytest_args)
    return environment.get_template(ProjectNames().workflow(kind)).render(choices._asdict(), pytest_args=arguments)
