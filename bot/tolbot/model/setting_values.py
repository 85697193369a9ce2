"""The settings and their defaults, with no I/O. `settings.py` reads them from a file."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from tolbot.model.device_specs import DEVICES, DeviceName
from tolbot.model.entries import Mode
from tolbot.model.failure_rates import MAX_SEEDS
from tolbot.model.results import RankCount, ShardNumber

Positive = Annotated[float, Meta(gt=0, le=1e9)]
TargetName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}\Z")]
MODE_SUFFIXES: dict[str, Mode] = {"-emulated-tf32": "emulated-tf32", "-tf32": "tf32", "-hf32": "tf32"}


class Target(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="kebab"):
    """A named kind of runner and precision mode."""

    device: DeviceName = "auto"
    mode: Mode = "strict"
    shards: ShardNumber = 1
    # For a suite that expects `torchrun`: how many ranks run each test.
    ranks: RankCount = 1
    runs_on: tuple[str, ...] = ()
    # On GitHub: the runner brings no Python and torch, so the workflow sets them up. By default its label tells.
    hosted: bool | None = None
    # On GitHub: it is reported, and nothing waits for it or is blocked by it.
    optional: bool = False


def implied_device_and_mode(name: str) -> tuple[DeviceName, Mode | None]:
    """Returns the device and the mode that a target's name implies by its start and its end, as in `a100-tf32`.

    A name that implies no device gives "auto". One that implies no mode, such as `ascend-910b`, gives None.
    """
    device = next((spec.name for spec in DEVICES.values() if re.match(spec.target_names, name.lower())), "auto")
    return device, next((mode for suffix, mode in MODE_SUFFIXES.items() if name.endswith(suffix)), None)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="kebab"):
    """The `[tool.tolbot]` table of `pyproject.toml`."""

    # Modules (`pkg.checks`) or paths (`tools/checks.py`, `tools/*`) that count as test code.
    helpers: tuple[str, ...] = ()
    # A project's own comparators, as "package.module:function" or "package.module:Class.method".
    comparators: tuple[Annotated[str, Meta(pattern=r"^\w+(\.\w+)*[.:]\w+(\.\w+)*\Z")], ...] = ()
    # Off for a library that takes other, slower paths while PyTorch's flag of this name is on.
    deterministic_algorithms: bool = True
    # Seconds for one test.
    timeout: Positive = 900
    # Seconds for all diagnosis of a run, seconds for one test's, and MiB for one test's recorded values.
    diagnose_seconds: Positive = 900
    diagnose_test_seconds: Positive = 120
    diagnose_memory: Positive = 2048
    # The relative loss in a recorded metric that still supports a wider tolerance.
    metric_loss: Annotated[float, Meta(ge=0, le=1)] = 0.001
    # Block when there are no base results to compare with.
    require_base: bool = False
    # On GitHub: re-runs of one commit after which only maintainers may retest, and minutes that a job may wait for a
    # runner before its target counts as missing.
    retest_limit: Annotated[int, Meta(ge=0, le=50)] = 3
    runner_wait_minutes: Positive = 180
    # On GitHub: a pull request is measured if it changes a file that matches `paths` and not `paths_ignore`.
    paths: Annotated[tuple[str, ...], Meta(min_length=1)] = ("*",)
    paths_ignore: tuple[str, ...] = ()
    skip_drafts: bool = False
    # Measure the default branch every night.
    nightly: bool = True
    # The `--seeds` of that run.
    nightly_seeds: Annotated[int, Meta(ge=1, le=MAX_SEEDS)] = 1
    # An approval changes the number in test code where it can, in place of an entry.
    approve_in_code: bool = False
    # Who the bot comments as, where the token is a GitHub App's.
    bot_login: str | None = None
    targets: dict[TargetName, Target] = {}

    @property
    def optional_targets(self) -> set[str]:
        return {name for name, target in self.targets.items() if target.optional}
