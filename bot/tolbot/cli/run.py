"""`tolbot run`: measures a pytest suite, and reports on it."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tolbot.cli import options
from tolbot.cli.earlier_results import DEFAULT_OUT
from tolbot.model.device_specs import DeviceName
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError, NothingMeasuredError
from tolbot.model.failure_rates import MAX_SEEDS

if TYPE_CHECKING:
    from tolbot.model.settings import Settings, Target

_NO_CHECK_HINT = "If the tests compare in code of their own, name it under `helpers` or `comparators` in [tool.tolbot]."


def run(
    pytest_args: Annotated[list[str] | None, typer.Argument(metavar="-- PYTEST_ARGS", help="Passed to pytest.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the results.")] = Path(DEFAULT_OUT),
    device: Annotated[DeviceName | None, typer.Option(help="[default: the target's, or auto]")] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="[default: named after the chip]")] = None,
    mode: Annotated[Mode | None, typer.Option(help="[default: the target's, or strict]")] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Tests are seeded from this.")] = 0,
    seeds: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_SEEDS, help="Try each test on N inputs, to find flaky ones."),
    ] = None,
    input_index: Annotated[
        int | None, typer.Option("--input", metavar="I", min=1, max=MAX_SEEDS, help="Try only this input of --seeds.")
    ] = None,
    twice: Annotated[bool, typer.Option("--twice", help="Run the suite twice, and require equal bits.")] = False,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run only the Ith of N parts of the suite.")] = "1/1",
    ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=4096, help="Run each test on N ranks, as torchrun would.")
    ] = None,
    base: Annotated[
        list[Path] | None, typer.Option(metavar="RESULTS", help="The base branch's results. Repeat for each file.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REV", help="Also replay what fails, is loosened or drifts on this commit.")
    ] = None,
    no_diagnose: Annotated[bool, typer.Option("--no-diagnose", help="Don't diagnose failing tests.")] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", min=0.1, help="Time limit for one test.")] = None,
    format: options.FormatOption = "text",
) -> None:
    """Run a pytest suite deterministically, diagnose its failures, and write the results."""
    from msgspec.structs import replace

    from tolbot.judge.pipeline import judge
    from tolbot.model.results import Results, Run
    from tolbot.model.results_file import load_results
    from tolbot.model.tolerances import FILE_NAME
    from tolbot.model.tolerances_file import load_tolerances
    from tolbot.protocol.job import Job
    from tolbot.run.against.git import Revision
    from tolbot.run.launchers import refuse_launcher
    from tolbot.run.pipeline import Baseline, measure
    from tolbot.run.suite import current_commit, tolerances_by_test

    shard_pair = _parse_shard(shard)
    refuse_launcher(os.environ, sys.argv[1:], is_a_shard=shard_pair != (1, 1))
    project = options.find_project(None)
    tolerances = load_tolerances(project.tolerances)
    bases = [load_results(path) for path in base or ()]
    _refuse_to_overwrite(out, [project.tolerances, *(base or ())])
    if against is not None and no_diagnose:
        raise InputError("--against: replays tests, which --no-diagnose forbids. Leave one of them out.")
    if seeds and input_index:
        raise InputError("--input: tries one input, and --seeds tries many. Leave one of them out.")
    seeds = seeds or (None if input_index else _nightly_seeds(project.settings))
    baseline = Baseline(bases, None if against is None else Revision.named(against))
    target_settings = _find_target(target, project.settings, device)
    mode, ranks = mode or target_settings.mode, ranks or target_settings.ranks
    device = device or ("cpu" if mode == "emulated-tf32" else target_settings.device)
    args = pytest_args or []
    job = Job(
        args=args,
        device=device,
        mode=mode,
        seed=seed,
        shard=shard_pair,
        ranks=ranks,
        hash_all=twice,
        tracks_draws=bool(input_index) or (seeds or 1) > 1,
        base_tolerances=tolerances_by_test(bases),
    )
    run_info = Run(
        target=target or "",
        mode=mode,
        seed=seed,
        shard=shard_pair,
        ranks=ranks,
        twice=twice,
        commit=current_commit(),
        args=args,
        seeds=seeds,
        input_index=input_index,
    )
    results = Results(complete=False, run=run_info, tests=[])

    settings = replace(project.settings, timeout=timeout or project.settings.timeout)
    measure(job, results, baseline, out, project.root, settings, diagnose=not no_diagnose)

    pytest_tolerances = project.root / run_info.root / FILE_NAME if run_info.root else None
    report = judge(
        [results],
        load_tolerances(pytest_tolerances) if pytest_tolerances else tolerances,
        base=[run for run in bases if run.run.target == run_info.target] or None,
        settings=project.settings,
        alone=True,
        expect_base=bool(bases),
    )
    if not (report.counts.observed or report.counts.failed) and shard_pair == (1, 1):
        options.show(report, format, results=None)
        raise NothingMeasuredError(f"no check was seen. {_NO_CHECK_HINT if report.counts.passed else 'No test ran.'}")
    options.show_and_exit(
        report,
        format,
        results=options.results_arguments([out], pytest_tolerances if run_info.root.startswith("..") else None),
    )


def _find_target(target: str | None, settings: "Settings", device: str | None) -> "Target":
    """Returns the settings of the named target, or the defaults.

    An unknown name needs `--device` if there are targets.
    """
    from tolbot.model.schema import did_you_mean
    from tolbot.model.settings import Target

    if target and settings.targets and target not in settings.targets and not device:
        choices = did_you_mean(target, settings.targets)
        raise InputError(f"--target {target}: is not in [tool.tolbot.targets]. {choices} For another, add --device.")
    return settings.targets.get(target or "", Target())


def _nightly_seeds(settings: "Settings") -> int | None:
    """Returns the `nightly-seeds` setting in a GitHub run that no commit started, as the nightly one is."""
    is_nightly = os.environ.get("GITHUB_EVENT_NAME") in ("workflow_dispatch", "schedule")
    return settings.nightly_seeds if is_nightly and settings.nightly_seeds > 1 else None


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= 4096:
        raise InputError(f"--shard {text}: is not a shard. Give I/N with I from 1 to N, such as 1/4.")
    return int(found[1]), int(found[2])


def _refuse_to_overwrite(out: Path, inputs: list[Path]) -> None:
    if any(os.path.realpath(out) == os.path.realpath(path) for path in inputs):
        raise InputError(f"--out {out}: is one of the run's inputs. Name another file.")
