"""Failures without repeats, in bounded memory, and the matching of a pytest run's several accounts of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tolbot.model.findings import Counts
from tolbot.triage.logs.logged import LoggedFailure
from tolbot.triage.logs.messages import stated

MOST_FAILURES = 10_000
# Each message becomes a finding that repeats its test's name. This bounds the characters of them all.
_MOST_TEXT = 6_000_000
OVERFLOW = f"Only the first failures are listed: {MOST_FAILURES:,} at most. Split the log to see the rest."


def figures(failure: LoggedFailure) -> frozenset[object]:
    return frozenset(map(stated, failure.messages))


def _is_bare(failure: LoggedFailure) -> bool:
    """Only a summary line tells of it, and that line may be the start of a comparison's message."""
    asserted = (failure.error or "assert").lower().startswith("assert")
    return asserted and not failure.file and not any(map(stated, failure.messages))


def _shortened(statements: set[frozenset[tuple[str, str]]]) -> set[frozenset[tuple[str, str]]]:
    """Those that say only a part of what another says about the same greatest difference."""
    alike = defaultdict(list)
    for statement in statements:
        if difference := dict(statement).get("max_abs"):
            alike[difference].append(statement)
    return {one for group in alike.values() for one in group if any(one < other for other in group[:100])}


class Ledger:
    def __init__(self) -> None:
        self._failures: dict[int, LoggedFailure] = {}
        self._text = 0
        self.names: set[str | None] = set()
        self.overflowed = False

    def __iter__(self) -> Iterator[LoggedFailure]:
        return iter(self._failures.values())

    def __len__(self) -> int:
        return len(self._failures)

    def add(self, failure: LoggedFailure) -> None:
        key = hash((failure.test, failure.file, failure.device, figures(failure)))
        if key in self._failures:
            return
        if len(self._failures) >= MOST_FAILURES or self._text >= _MOST_TEXT:
            self.overflowed = True
            return
        self._failures[key] = failure
        self.names.add(failure.test)
        self._text += max(len(failure.messages), 1) * (len(failure.test or "") + 400)


class Run:
    """One run's accounts. A traceback has the figures but a short name; a summary line has the node id."""

    def __init__(self) -> None:
        self.tracebacks, self.reruns, self.summaries, self.progress, self.loose = (Ledger() for _ in range(5))
        # Under --tb=line, failures have no names and come in the order of the summary.
        self.unnamed: list[LoggedFailure] = []
        self.summary_order: list[str] = []
        # Test by test, for runners that end with no count.
        self.counts = Counts()

    @property
    def overflowed(self) -> bool:
        return any(ledger.overflowed for ledger in (self.tracebacks, self.summaries, self.progress, self.loose))

    def failures(self, failed: int | None) -> list[LoggedFailure]:
        """`failed` is the runner's own count, or None where the run has no end."""
        found = self._named([*self.tracebacks, *self._paired()])
        listed = {failure.test for failure in found}
        told = {failure.test for failure in found if failure.messages}
        summaries = [s for s in self.summaries if s.test not in (told if s.messages else listed)]
        replaced = {summary.test for summary in summaries}
        found = [failure for failure in found if failure.test not in replaced] + summaries
        found = self._with_reruns(found, ended=failed is not None)
        listed = {failure.test for failure in found}
        if failed is None or len(listed) < failed:
            found += [failure for failure in self.progress if failure.test not in listed]
        # absl, which JAX uses, announces its tests as GoogleTest does and then reports them as unittest does.
        found = [f for f in found if f.runner != "gtest" or (f.test or "").replace(".", "::") not in listed]
        return self._with_loose(found, failed)

    def _paired(self) -> list[LoggedFailure]:
        if len(self.unnamed) != len(self.summary_order):
            return [replace(failure, test=None) for failure in self.unnamed if failure.messages]
        return [replace(failure, test=test) for failure, test in zip(self.unnamed, self.summary_order, strict=True)]

    def _named(self, failures: Iterable[LoggedFailure]) -> list[LoggedFailure]:
        """Gives each failure its node id. Tests of one name in several files go by file, else by order."""
        ids: dict[str | None, dict[str, None]] = defaultdict(dict)
        for mention in (*self.summaries, *self.progress):
            ids[(mention.test or "").partition("::")[2]][mention.test or ""] = None
        named, turns = [], dict.fromkeys(ids, 0)
        for failure in failures:
            if options := list(ids.get(failure.test, ())):
                same_file = [test for test in options if (failure.file or "").endswith(test.partition("::")[0])]
                in_turn = options[turns[failure.test] % len(options)]
                turns[failure.test] += 1
                failure = replace(failure, test=same_file[0] if len(same_file) == 1 else in_turn, runner="pytest")
            named.append(failure)
        return named

    def _with_reruns(self, found: list[LoggedFailure], ended: bool) -> list[LoggedFailure]:
        final = {failure.test: failure for failure in found}
        changed: dict[str | None, LoggedFailure] = {}
        for attempt in self._named(self.reruns):
            last = final.get(attempt.test)
            if last is None:
                changed[attempt.test] = replace(attempt, unrepeatable="It failed, then passed." if ended else None)
            elif not any(message.max_abs is not None for message in last.messages):
                changed[attempt.test] = last if not attempt.messages else attempt
            elif attempt.messages and figures(attempt) != figures(last):
                changed[attempt.test] = replace(last, unrepeatable="Its figures changed from one attempt to the next.")
        return [failure for failure in found if failure.test not in changed] + list(changed.values())

    def _with_loose(self, found: list[LoggedFailure], failed: int | None) -> list[LoggedFailure]:
        """Messages outside any test's report count only where the reports leave a failure unexplained."""
        known = {stated(message) for failure in found for message in failure.messages}
        copies = known | _shortened(known | {stated(failure.messages[0]) for failure in self.loose})
        named = {stated(failure.messages[0]) for failure in self.loose if failure.test}
        loose = [
            f for f in self.loose if (said := stated(f.messages[0])) not in copies and (f.test or said not in named)
        ]
        bare = [failure for failure in found if _is_bare(failure)]
        if len(bare) == len(loose) == 1:
            return [replace(f, messages=loose[0].messages) if f is bare[0] else f for f in found]
        if failed is not None and len(found) - len(bare) >= failed:
            return found
        # A first line alone, such as a warning that says "are not close", is too little to go by.
        return found + [failure for failure in loose if stated(failure.messages[0]) or not found]
