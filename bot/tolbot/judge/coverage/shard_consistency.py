"""Checks that the results files of one target belong to one run, and hold all the tests that it selected."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tolbot.model.collection import SuiteCollection
from tolbot.model.results import Results

_ALL_AGAIN = "Run every shard again"
ResultsWithCollection = tuple[Results, SuiteCollection]


def why_mixed(runs: Sequence[Results]) -> str | None:
    """Returns why one target's results files don't add up to one run, or None if they do."""
    return _commit_mismatch(runs) or next(_collection_mismatches(runs), None)


def _commit_mismatch(runs: Sequence[Results]) -> str | None:
    commits = sorted({r.run.commit for r in runs if r.run.commit and (r.collection or r.run.shard[1] > 1)})
    if len(commits) < 2:
        return None
    return (
        f"The results are of different commits ({', '.join(commit[:7] for commit in commits[:8])}), so they don't "
        f"add up. {_ALL_AGAIN} on one commit. On GitHub, re-run all jobs: one job alone can measure a newer merge."
    )


def _collection_mismatches(runs: Sequence[Results]) -> Iterator[str]:
    """Yields each way in which the shards disagree on the selected tests, or fail to hold them all.

    A target may have several selections, but each needs all its shards. A file that records no collection fits any.
    """
    unstated = {results.run.shard for results in runs if results.collection is None}
    stated = [(results, results.collection) for results in runs if results.collection]
    groups: dict[object, list[ResultsWithCollection]] = defaultdict(list)
    for results, collection in stated:
        run = results.run
        groups[run.shard[1], run.mode, run.ranks, collection.ids, collection.code].append((results, collection))
    for group in groups.values():
        (first, suite), count = group[0], group[0][0].run.shard[1]
        sizes = {results.run.shard: len(results.tests) - collection.unopened for results, collection in group}
        if len(sizes) < count:
            others = (other for other in stated if other[0].run.shard[1] == count and other[0].run.shard not in sizes)
            if other := next((other for other in others if other[0].run.shard not in unstated), None):
                yield _describe_difference((first, suite), other)
        elif all(r.complete and not r.problem for r, _ in group) and (total := sum(sizes.values())) < suite.selected:
            yield f"The results hold {total:,} of the {suite.selected:,} tests that were selected. {_ALL_AGAIN}."


def _describe_difference(shard: ResultsWithCollection, other_shard: ResultsWithCollection) -> str:
    """Returns a message that says how two shards differ, and what to do about it."""
    (first, ours), (second, theirs) = sorted((shard, other_shard), key=lambda stated: stated[0].run.shard)
    shards = "Shards {}/{} and {}/{}".format(*first.run.shard, *second.run.shard)
    if first.run.mode != second.run.mode:
        return f"{shards} ran in the modes {first.run.mode} and {second.run.mode}. {_ALL_AGAIN} in one mode."
    if first.run.ranks != second.run.ranks:
        return f"{shards} ran on {first.run.ranks} and {second.run.ranks} ranks. {_ALL_AGAIN} with the same `--ranks`."
    if ours.ids == theirs.ids:
        return f"{shards} ran different code: a source file was edited between them. {_ALL_AGAIN}."
    if ours.selected == theirs.selected:
        return (
            f"{shards} selected tests with different ids, so some tests may have run in no shard. Look for ids that "
            f"hold an address, a time or a random value, and give those tests stable `ids=`. {_ALL_AGAIN}."
        )
    return (
        f"{shards} selected different tests ({ours.selected:,} and {theirs.selected:,}), so some may have run in no "
        f"shard. {_ALL_AGAIN}, with the same arguments and the same packages."
    )
