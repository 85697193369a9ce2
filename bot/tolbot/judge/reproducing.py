"""The shell command that repeats a finding on a like machine."""

import shlex
from collections.abc import Iterable, Sequence

from tolbot.model.findings import Finding
from tolbot.model.results import Results, Run


def add_commands(findings: Iterable[Finding], runs: Sequence[Results]) -> None:
    """A finding about an entry has no target, and gets the first run of the test that the entry names."""
    wanted = [finding for finding in findings if finding.test]
    by_target = {results.run.target: results.run for results in runs}
    entries = any(finding.target is None for finding in wanted)
    by_test = {test.id: results.run for results in reversed(runs) for test in results.tests} if entries else {}
    for finding in wanted:
        run = by_target.get(finding.target) if finding.target else by_test.get(finding.test or "")
        if run and finding.test:
            finding.reproduce = command(finding.test, run)


def command(test: str, run: Run) -> str:
    options = ["--out", "rerun.json", *(["--device", run.machine.device] if run.machine else [])]
    options += ["--mode", run.mode, "--seed", str(run.seed), *["--twice"] * run.twice]
    # Options such as --dtype=float16 can decide which tests exist.
    kept = [arg for arg in run.args if arg.startswith("--") and "=" in arg]
    # Ids start at pytest's root folder. One that starts like an option or an argument file must stay a path.
    path = f"{run.root}/{test}" if run.root else f"./{test}" if test.startswith(("-", "@")) else test
    return shlex.join(["tolbot", "run", *options, "--", *kept, path])
