"""Finds what a run left out of its suite. No entry may be written, changed or removed for tests that no run saw."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.model.node_id import NodeId
from tolbot.model.results import Results, TestResult

_SELECTING = ("-k", "-m", "-x", "--deselect", "--lf", "--last-failed", "--sw", "--stepwise", "--maxfail", "--exitfirst")
# Short options can share a dash, as in `-vk conv`.
_SELECTING_AFTER_FLAGS = re.compile(r"-[lqsv]+[kmx]")


def may_hide_parameters(results: Results) -> bool:
    """Returns whether the arguments may have left out some of a test's parameters, without the results saying so.

    Only results that don't record their collection can hide that.
    """
    return results.collection is None and any(
        arg.startswith((*_SELECTING, "@")) or _SELECTING_AFTER_FLAGS.match(arg) or NodeId(arg).parameters
        for arg in results.run.args
    )


def unseen_parameters(tests: Sequence[JudgedTest]) -> Iterator[JudgedTest]:
    """Yields a placeholder test, which never ran, for a failing function's deselected or skipped parameters."""
    failing = {
        (NodeId(j.test.id).function, _device(j.results)) for j in tests if j.test.outcome == "failed" and j.checks
    }
    if not failing:
        return
    runs: dict[str | None, dict[int, Results]] = defaultdict(dict)
    fully_selected: set[tuple[str, str]] = set()
    ran = {judged.key for judged in tests if judged.test.outcome != "skipped" or judged.checks}
    for judged in tests:
        results, function = judged.results, NodeId(judged.test.id).function
        if results.collection:
            runs[_device(results)][id(results)] = results
            if function not in results.collection.left_out:
                fully_selected.add((results.run.target, function))
            if judged.key not in ran and (function, _device(results)) in failing:
                yield _placeholder_test(results, function)
    for function, device in failing:
        for results in runs[device].values():
            left_out = results.collection.left_out if results.collection else {}
            has_left_out = function in left_out or NodeId(function).file in left_out
            if has_left_out and (results.run.target, function) not in fully_selected:
                yield _placeholder_test(results, function)


def selection_notes(runs: Sequence[Results]) -> list[str]:
    """Returns notes that say on which targets only part of the suite was selected."""
    targets: dict[str, set[str]] = defaultdict(set)
    for results in runs:
        if not (collection := results.collection):
            continue
        filters = shlex.join(collection.filters)[:300]
        if collection.selected < collection.collected:
            how = f"with {filters}" if filters else "by a conftest file or a plugin"
            note = f"{collection.selected:,} of {collection.collected:,} collected tests were selected, {how}"
            targets[note].add(results.run.target)
        elif "--lf" in collection.filters or any(arg.startswith("--ignore") for arg in collection.filters):
            targets[f"pytest may have left files out, with {filters}"].add(results.run.target)
    return [f"On {', '.join(sorted(names))}, {note}. The rest did not run." for note, names in targets.items()]


def _device(results: Results) -> str | None:
    return results.run.machine.device if results.run.machine else None


def _placeholder_test(results: Results, function: str) -> JudgedTest:
    return JudgedTest(results, TestResult(id=f"{function}[]", outcome="missing"), [])
