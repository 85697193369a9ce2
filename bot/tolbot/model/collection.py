"""Which tests pytest found and selected. Counts, digests and names without parameters keep it small."""

from msgspec import Struct

from tolbot.model.stats import Count


class SuiteCollection(Struct, kw_only=True, omit_defaults=True):
    """What pytest collected for the whole suite, before sharding. A results file holds only its own shard's tests."""

    collected: Count
    selected: Count
    # A digest of the selected tests' ids.
    ids: str
    # A digest of their files, and of the uncommitted changes to other source files.
    code: str
    # How many collected tests were not selected: by file where none of its tests was, and else by function.
    left_out: dict[str, Count] = {}
    # The arguments that select tests, as pytest understood them, also from `addopts` and PYTEST_ADDOPTS.
    filters: list[str] = []
    # How many of this file's `tests` are not a test, but a file or class that was skipped or could not be collected.
    unopened: Count = 0
    # The files outside the suite that hold its plugins, fixtures or helpers. An installed one starts at its package.
    support: list[str] = []
