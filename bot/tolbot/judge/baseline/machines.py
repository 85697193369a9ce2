"""Finds what differs between the machines of two runs of a target. That changes errors, whatever the code does."""

from collections.abc import Sequence

from tolbot.judge.coverage.coverage import by_target
from tolbot.model.device_specs import TOOLKITS
from tolbot.model.results import Results

_PARTS = ("torch", "driver", *TOOLKITS, "chip")
# The part of the machine, such as "driver", with its old and its new value.
MachineChange = tuple[str, str, str]


def machine_changes(runs: Sequence[Results], earlier: Sequence[Results]) -> dict[str, list[MachineChange]]:
    """Returns the changes in software or chip for each target that has any.

    Shards may run on different machines, so only a value that no earlier shard had counts.
    """
    before, changes = by_target(earlier), {}
    for target, target_runs in by_target(runs).items():
        parts = ((part, _values(before.get(target, ()), part), _values(target_runs, part)) for part in _PARTS)
        if new := [(part, min(was), min(now - was)) for part, was, now in parts if was and now - was]:
            changes[target] = new
    return changes


def _values(runs: Sequence[Results], part: str) -> set[str]:
    return {value for results in runs if results.run.machine and (value := getattr(results.run.machine, part))}
