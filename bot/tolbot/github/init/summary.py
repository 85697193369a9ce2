"""What `tolbot init` prints at the end: its guesses, and the steps that remain."""

import textwrap
from collections.abc import Iterator, Mapping

from tolbot.github.api.names import runner_of
from tolbot.github.init.install import Install
from tolbot.github.init.source import Source, is_pushed
from tolbot.github.init.workflows import Choices
from tolbot.model.settings import Target
from tolbot.protocol.requirements import SUPPORTED_TORCH, SUPPORTED_TRITON

_WIDTH = 100


def describe_targets(targets: Mapping[str, Target]) -> Iterator[str]:
    yield ""
    yield "Targets (change them in pyproject.toml):"
    for name, target in targets.items():
        labels, hosted = runner_of(name, target)
        runner = "hosted" if hosted else "not hosted: it must bring Python and torch"
        yield f"  {name}: device {target.device}, mode {target.mode}, on [{', '.join(labels)}] ({runner})"
        if target.device == "auto":
            yield from _wrap(
                f"Set `device` for {name}, or a runner with no accelerator will test on its CPU. It is `cuda` for "
                "NVIDIA and AMD, `npu` for Ascend, or `cpu`. tolbot doesn't run on Intel's or Apple's GPUs.",
                "    ",
            )


def describe_workflows(choices: Choices, targets: Mapping[str, Target], guess: Install | None) -> Iterator[str]:
    """Yields what the workflows were written with. `guess` is None if the user has just given the install command."""
    yield ""
    yield "Workflows (change them with `tolbot init --update` and --branch, --install or --commit):"
    yield f"  Default branch: {choices.branch}"
    devices = {target.device for name, target in targets.items() if runner_of(name, target).hosted}
    if devices:
        yield f"  Hosted runners: Python {choices.python}, and torch{SUPPORTED_TORCH} unless the project pins another"
    if "cpu" in devices:
        triton = f"triton{SUPPORTED_TRITON}, which the project imports" if choices.triton else "no Triton"
        yield f"  Hosted CPU runners: torch's CPU build, and {triton}"
    yield f"  Install command: {choices.install}"
    if guess and guess.command != choices.install:
        yield f"  That command was kept. The project's files suggest: {guess.command}"
    elif guess:
        yield f"  Test dependencies: {', '.join(guess.found) or 'none found. If there are any, give --install'}"
    for name in guess.unread if guess else ():
        yield f"  {name} can't be parsed, so the guess lacks any extras in it."
    if choices.source.commit:
        yield f"  tolbot: from {choices.source.repository} at {choices.source.commit}"


def remaining_steps(
    choices: Choices, targets: Mapping[str, Target], *, is_current: bool, is_update: bool
) -> Iterator[str]:
    """Yields the numbered steps. Without `is_current`, some workflow was kept, and has a source of its own."""
    steps = list(_source_steps(choices.source)) if is_current else []
    if not is_update:
        steps += _first_steps(choices, targets)
    if steps:
        yield from ("", "Next, in this order:")
    for number, step in enumerate(steps, 1):
        yield from _wrap(step, f"  {number}. ")
    if not is_update:
        yield from ("", "In a private repository, the hourly sweep is billed as 720 minutes a month or more.")


def _source_steps(source: Source) -> Iterator[str]:
    if source.is_here:
        return
    if not source.commit:
        yield (
            "Set the Actions variable TOLBOT_SOURCE to URL@COMMIT of a public copy of tolbot. It isn't on PyPI, and "
            "this copy doesn't know which repository it came from. To pin it in the workflows instead, run "
            "`tolbot init --update` with --repository and --commit."
        )
        return
    commit, pushed = f"tolbot's commit {source.commit[:7]}", is_pushed(source)
    if pushed is None:
        yield f"Check that {commit} is in {source.repository}, or every job will fail. Local git can't tell."
    elif not pushed:
        yield f"Push {commit} to {source.repository}, or every job will fail. As of the last fetch, it isn't there."
    if source.action:
        yield (
            f"If {source.repository} is private, allow access under its Settings > Actions > General > Access. "
            "Even then it serves only private repositories of the same owner."
        )
    else:
        yield f"Check that {source.repository} can be cloned without credentials. The workflows have none."


def _first_steps(choices: Choices, targets: Mapping[str, Target]) -> Iterator[str]:
    if own := [name for name, target in targets.items() if not runner_of(name, target).hosted]:
        yield (
            f"Have Actions require approval for all external contributors, then start runners for {', '.join(own)}. "
            "For one of GitHub's own GPU or larger runners, set the target's `runs-on` and `hosted = true` instead."
        )
    status, branch_status = choices.project.status, choices.project.branch_status(choices.branch)
    yield f"Commit these files to {choices.branch}, and push. That run measures the base for pull requests."
    yield f'Open a pull request, and wait until its status "{status}" has passed.'
    yield (
        f'Only then require "{status}" on {choices.branch}: GitHub offers a status once it has passed. '
        f'Never require "{branch_status}". No pull request gets it, so all would be blocked.'
    )


def _wrap(text: str, start: str) -> list[str]:
    indent = " " * len(start)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
