"""The shell command that repeats a finding on a like machine."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

from tolbot.model.findings import Finding
from tolbot.model.results import Results, Run

_BY_PAST_RUNS = re.compile(r"--(lf|last-failed|(sw|stepwise)(-skip|-reset)?|testmon(-forceselect)?)")
# An option that the next argument may belong to. pytest's commonest flags take no value.
_MAY_TAKE_A_VALUE = re.compile(r"--[^=]+|-(?![lqsvx]+$)[a-zA-Z]+")


def add_commands(findings: Iterable[Finding], runs: Sequence[Results]) -> None:
    """A finding about an entry has no target, and gets the first run of the test that the entry names."""
    wanted = [finding for finding in findings if finding.test]
    by_target = {results.run.target: results for results in runs}
    entries = any(finding.target is None for finding in wanted)
    by_test = {test.id: results for results in reversed(runs) for test in results.tests} if entries else {}
    options = {id(results): _suites_options(results) for results in runs} if wanted else {}
    for finding in wanted:
        results = by_target.get(finding.target) if finding.target else by_test.get(finding.test or "")
        if results and finding.test:
            finding.reproduce = _command(finding.test, results.run, options[id(results)])


def _command(test: str, run: Run, suites_options: Sequence[str]) -> str:
    options = ["--out", "rerun.json", *(["--device", run.machine.device] if run.machine else [])]
    options += ["--mode", run.mode, "--seed", str(run.seed), *["--twice"] * run.twice]
    # Ids start at pytest's root folder. One that starts like an option or an argument file must stay a path.
    path = f"{run.root}/{test}" if run.root else test
    # It comes first, since an option such as `--cov` would take it for its value.
    return shlex.join(["tolbot", "run", *options, "--", "./" * path.startswith(("-", "@")) + path, *suites_options])


def _suites_options(results: Results) -> list[str]:
    """Returns pytest's arguments, less the paths and what selects by past runs. Any other may change the test."""
    args = results.run.args
    places: dict[str, list[int]] = {}
    for place, arg in enumerate(args):
        places.setdefault(arg, []).append(place)
    after_option = {place + 1 for place, arg in enumerate(args) if _MAY_TAKE_A_VALUE.fullmatch(arg)}
    if results.collection:
        # These are the words that pytest took for paths. One of them may also be an option's value.
        counts = Counter(word for word in results.collection.filters if not word.startswith("-"))
        paths = {
            place
            for word, count in counts.items()
            for place in sorted(places.get(word, ()), key=lambda place: place not in after_option)[-count:]
        }
    else:
        paths = {place for place, arg in enumerate(args) if not (place in after_option or arg.startswith(("-", "@")))}
    return [arg for place, arg in enumerate(args) if place not in paths and not _BY_PAST_RUNS.fullmatch(arg)]
