"""`tolbot init`: sets a repository up for GitHub."""

from pathlib import Path
from typing import Annotated

import typer

from tolbot.cli import options
from tolbot.model.errors import InputError


def init(
    pytest_args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- PYTEST_ARGS]", help="The workflow's arguments for pytest.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="Such as a100, a100-tf32 or ascend-910b. May be repeated. Default: cpu."),
    ] = None,
    shards: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Jobs for each target.")] = 1,
    repository: Annotated[
        str | None,
        typer.Option(metavar="URL", help="tolbot's repository, as OWNER/NAME or an address. Default: this copy's."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="The commit of tolbot to pin. Default: this copy's.")
    ] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="Your default branch. Default: ask git.")] = None,
    install: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Installs your project on a runner. Default: a guess.")
    ] = None,
    project: Annotated[
        str, typer.Option(metavar="FOLDER", help="A project of a monorepo, by its path from the repository's root.")
    ] = "",
    update: Annotated[
        bool, typer.Option("--update", help="Bring the workflows up to date, and show what changes.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="With --update: overwrite edited workflows too.")] = False,
) -> None:
    """Write the GitHub workflows, the targets and an empty tolerances.json. Without --update, overwrites nothing."""
    from tolbot.github.api.names import ProjectNames
    from tolbot.github.init import guesses, scaffold, summary, workflows
    from tolbot.github.init.install import guess_install
    from tolbot.github.init.source import Source, ask_git, find_source
    from tolbot.github.init.update import previous_choices, update_workflows
    from tolbot.model.settings import load_settings

    if force and not update:
        raise InputError("--force: goes with --update. Give both, or neither.")
    root = Path(ask_git(".", "rev-parse", "--show-toplevel") or ".")
    project_names = ProjectNames.from_folder(
        "" if project == "." else project.removeprefix("./").rstrip("/"), "--project"
    )
    folder = root / project_names.folder
    if not folder.is_dir():
        raise InputError(f"--project: {folder} is not a folder. Give its path from the repository's root.")
    if update and not (root / project_names.workflow_path()).is_file():
        raise InputError(
            f"{project_names.workflow_path()}: does not exist. Leave out --update to write it, or give --project."
        )
    settings = load_settings(folder)
    names = target or list(settings.targets) or ["cpu"]
    targets = {name: settings.targets.get(name) or scaffold.target_from(name, shards) for name in names}
    install_guess = guess_install(folder)
    guess = workflows.Choices(
        Source(),
        guesses.default_branch(root),
        install_guess.command,
        (),
        project_names,
        guesses.python_for(folder),
        guesses.imports_triton(folder),
    )
    before = previous_choices(root, guess) if update else guess
    arguments = pytest_args or before.pytest_args
    # pytest would otherwise take a folder further up, whose configuration it finds, for its root.
    has_rootdir = not project_names.folder or any(argument.startswith("--rootdir") for argument in arguments)
    choices = before._replace(
        source=find_source(repository or before.source.repository, commit),
        branch=branch or before.branch,
        install=install or before.install,
        pytest_args=arguments if has_rootdir else ["--rootdir=.", *arguments],
    )
    written = workflows.render(choices)
    if update:
        options.print_lines(update_workflows(root, before, choices, force=force))
    if target or not update:
        for line in scaffold.set_up(root, project_names, targets, {} if update else written):
            print(line)
    # Targets that could not be appended to pyproject.toml are described too.
    targets |= load_settings(folder).targets
    is_current = all(scaffold.has_content(root / name, text) for name, text in written.items())
    options.print_lines(summary.describe_targets(targets))
    if is_current:
        options.print_lines(summary.describe_workflows(choices, targets, None if install else install_guess))
    else:
        print("\nThe workflows that were kept still install tolbot and the project as they did.")
    options.print_lines(summary.remaining_steps(choices, targets, is_current=is_current, is_update=update))
