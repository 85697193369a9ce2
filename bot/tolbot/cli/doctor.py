"""`tolbot doctor`: checks that a runner is fit to measure."""

import os
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from tolbot.model import files
from tolbot.model.device_specs import DeviceName
from tolbot.model.entries import Mode
from tolbot.model.errors import InputError

if TYPE_CHECKING:
    from tolbot.self_test.trials import Trial

_REPORT = Path("tolbot-self-test.json")
_PACKAGES = ("tolbot", "torch", "torch_npu", "numpy")


def doctor(
    device: Annotated[DeviceName, typer.Option(help="The device to check.")] = "auto",
    mode: Annotated[Mode, typer.Option(help="The precision mode that this runner must support.")] = "strict",
    chip: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Fail unless the chip matches, such as a100 or 'ascend910b*'.")
    ] = None,
    output: Annotated[Literal["text", "json"], typer.Option("--format", help="How to print the outcome.")] = "text",
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also diagnose built-in correct and buggy kernels on the device.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Where --self-test writes its report, if not {_REPORT}.")
    ] = None,
) -> None:
    """Check a runner: device, driver, flags, repeatability, a known answer, Triton, and TF32 or HF32 off and on."""
    from tolbot.devices.select import select_device
    from tolbot.run.environment import environment

    if out and not self_test:
        raise InputError("--out: only the self-test writes a file. Add --self-test.")
    # The variables come first: torch reads some of them as it loads.
    os.environ.update(environment(device, mode, 0, os.environ))
    selected = select_device(device)
    from tolbot.devices.doctor import run_checkup, triton_distributions

    checkup = run_checkup(selected, mode, chip)
    report: dict[str, Any] = msgspec.structs.asdict(checkup)
    width = max(len(probe.name) for probe in checkup.probes)
    lines = [f"{probe.status:<8} {probe.name:<{width}}  {probe.detail}" for probe in checkup.probes]
    if self_test:
        from tolbot.self_test.trials import run_trials

        path = out or _REPORT
        trials: list[Trial] = []
        versions = {name: found.version for name in _PACKAGES for found in distributions(name=name)}
        report |= {"verdict": "unfinished", "versions": versions | triton_distributions(), "trials": trials}
        # The file is rewritten after each trial, since a kernel may take the process down.
        files.write_atomically(path, _encoded(report))
        for trial in run_trials(selected):
            trials.append(trial)
            files.write_atomically(path, _encoded(report))
        report["verdict"] = "fail" if any(trial.status == "failed" for trial in trials) else checkup.verdict
        files.write_atomically(path, _encoded(report))
        lines += _summary(trials, path)
    fit = report["verdict"] == "pass"
    lines += ["", f"This runner is {'fit' if fit else 'not fit'} for {selected.name}, mode {mode}."]
    print(_encoded(report).decode() if output == "json" else "\n".join(lines))
    raise typer.Exit(0 if fit else 1)


def _encoded(report: dict[str, Any]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=2)


def _summary(trials: list["Trial"], path: Path) -> list[str]:
    """Returns a line for each trial that was not ok, then the totals."""
    count = Counter(trial.status for trial in trials)
    return [
        "",
        *(
            f"{t.status:<8} {', '.join(filter(None, (t.name, t.kernel and f'{t.kernel} kernel', t.dtype, t.mode)))}: "
            f"{t.detail}"
            for t in trials
            if t.status != "ok"
        ),
        f"Self-test: {count['ok']} verdicts right, {count['failed']} wrong, {count['warning']} undecided. "
        f"To report a wrong one, attach {path}.",
    ]
