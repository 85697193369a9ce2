"""`tolbot doctor`: check a runner."""

import os
from typing import Annotated, Literal

import typer

from tolbot.model.device_specs import DeviceName
from tolbot.model.entries import Mode


def doctor(
    device: Annotated[DeviceName, typer.Option(help="The device to check.")] = "auto",
    mode: Annotated[Mode, typer.Option(help="The precision mode that this runner must support.")] = "strict",
    chip: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Fail on any other chip than this: a100, 'ascend910b*'.")
    ] = None,
    output: Annotated[Literal["text", "json"], typer.Option("--format", help="How to print the outcome.")] = "text",
) -> None:
    """Check a runner: device, driver, flags, repeatability, a known answer, and TF32 or HF32 off and on."""
    import msgspec

    from tolbot.devices.select import select_device
    from tolbot.run.environment import environment

    # The variables come first: torch reads some of them as it loads.
    os.environ.update(environment(device, mode, 0, os.environ))
    selected = select_device(device)
    from tolbot.devices.doctor import examine

    checkup = examine(selected, mode, chip)
    if output == "json":
        print(msgspec.json.format(msgspec.json.encode(checkup).decode(), indent=2))
    else:
        width = max(len(probe.name) for probe in checkup.probes)
        for probe in checkup.probes:
            print(f"{probe.status:<8} {probe.name:<{width}}  {probe.detail}")
        print(f"\nThis runner is {'fit' if checkup.verdict == 'pass' else 'not fit'} for {selected.name}, mode {mode}.")
    raise typer.Exit(0 if checkup.verdict == "pass" else 1)
