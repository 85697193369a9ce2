"""Which tests pytest found and selected. Counts, digests and names without parameters keep it small."""

from msgspec import Struct

from tolbot.model.stats import Count


class SuiteCollection(Struct, kw_only=True, omit_defaults=True):
    """Of the whole suite, before it was cut into shards. The tests of a results file are its shard's part."""

    collected: Count
    selected: Count
    # Of the selected tests' ids, and of their files with the uncommitted changes to other source files.
    ids: str
    code: str
    # How many collected tests were not selected: by file where none of its tests was, and else by function.
    left_out: dict[str, Count] = {}
    # The arguments that select tests, as pytest understood them, also from `addopts` and PYTEST_ADDOPTS.
    filters: list[str] = []
    # How many of this file's `tests` are no test, but a file or class that was skipped or could not be collected.
    unopened: Count = 0
