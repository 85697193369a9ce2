"""Removes repeated failures in bounded memory, and merges the several reports that pytest prints of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile

from msgspec.structs import asdict, replace

from tolbot.model.findings import Counts
from tolbot.model.node_id import NodeId
from tolbot.triage.logs.body import may_be_assertion
from tolbot.triage.logs.messages import distinct, stated_fields
from tolbot.triage.logs.records import LoggedFailure, Message

MOST_FAILURES = 10_000
# Each message becomes a finding that repeats its test's name. This bounds the characters of them all.
_MOST_TEXT = 6_000_000
OVERFLOW = f"Only the first failures are listed: {MOST_FAILURES:,} at most. Split the log to see the rest."
UNCOUNTED = "The test runner counted no failure for it."
_BY_ORDER = "Only the order of the summary ties these numbers to this test."


def stated_numbers(failure: LoggedFailure) -> frozenset[object]:
    """Returns what a failure's messages state, in a form that can be compared and hashed."""
    return frozenset(map(stated_fields, failure.messages))


def _is_bare(failure: LoggedFailure) -> bool:
    """Returns whether the failure is known only from a summary line, which may start a comparison's message."""
    return may_be_assertion(failure.error) and not failure.file and not any(map(stated_fields, failure.messages))


def uncounted_mismatches(failure: LoggedFailure) -> list[LoggedFailure]:
    """Returns the mismatches in text that the test runner blames on no test, as a list of at most one failure.

    They are reported only where nothing else failed.
    """
    messages = distinct(filter(stated_fields, failure.messages))
    return [replace(failure, messages=messages, caveat=UNCOUNTED)] if messages else []


def _joined(start: Message, end: Message) -> Message | None:
    """Joins two parts of one message. Returns None if they disagree."""
    said = stated_fields(start) | stated_fields(end)
    if len(dict(said)) < len(said):
        return None
    return replace(end, **{name: value for name, value in asdict(start).items() if getattr(end, name) is None})


def _shortened(statements: set[frozenset[tuple[str, str]]]) -> set[frozenset[tuple[str, str]]]:
    """Returns the statements that say only a part of what another says about the same greatest difference."""
    alike = defaultdict(list)
    for statement in statements:
        if difference := dict(statement).get("max_abs"):
            alike[difference].append(statement)
    return {part for group in alike.values() for part in group if any(part < other for other in group[:100])}


class FailureSet:
    """Distinct failures in the order of their arrival. Once it is full, it drops new ones and sets `overflowed`."""

    def __init__(self) -> None:
        self._failures: dict[int, LoggedFailure] = {}
        self._text_size = 0
        self.names: set[str | None] = set()
        self.overflowed = False

    def __iter__(self) -> Iterator[LoggedFailure]:
        return iter(self._failures.values())

    def __len__(self) -> int:
        return len(self._failures)

    def add(self, failure: LoggedFailure) -> None:
        key = hash((failure.test, failure.file, failure.device, stated_numbers(failure)))
        if key in self._failures:
            return
        if len(self._failures) >= MOST_FAILURES or self._text_size >= _MOST_TEXT:
            self.overflowed = True
            return
        self._failures[key] = failure
        self.names.add(failure.test)
        self._text_size += max(len(failure.messages), 1) * (len(failure.test or "") + 400)


class PytestRun:
    """The reports of one pytest run, by kind.

    They have to be merged, since a traceback has the numbers but a short name, and a summary line has the node id.
    """

    def __init__(self) -> None:
        # `unattributed` holds the messages that are outside any test's report.
        self.tracebacks, self.reruns, self.summaries, self.progress, self.unattributed = (
            FailureSet() for _ in range(5)
        )
        # What passing tests printed, and expected failures.
        self.excused = FailureSet()
        # The text above the log's first marker, read as the end of a traceback.
        self.partial_traceback: LoggedFailure | None = None
        # How many of `unattributed` came from that text.
        self.unattributed_above = 0
        # Under --tb=line, failures have no names and come in the order of the summary.
        self.unnamed: list[LoggedFailure] = []
        self.summary_order: list[str] = []
        # The log starts in the middle of those unnamed failures.
        self.lost_start = False
        # Counted test by test, for runners that end with no count.
        self.counts = Counts()

    @property
    def overflowed(self) -> bool:
        return any(kept.overflowed for kept in (self.tracebacks, self.summaries, self.progress, self.unattributed))

    def failures(self, failed: int | None) -> list[LoggedFailure]:
        """Merges the reports into failures. `failed` is the runner's own count, or None if the run has no end."""
        found = self._named([*self.tracebacks, *self._paired(ended=failed is not None)])
        listed = {failure.test for failure in found}
        with_messages = {failure.test for failure in found if failure.messages}
        summaries = [s for s in self.summaries if s.test not in (with_messages if s.messages else listed)]
        replaced = {summary.test for summary in summaries}
        found = [failure for failure in found if failure.test not in replaced] + summaries
        found = self._with_reruns(found, ended=failed is not None)
        listed = {failure.test for failure in found}
        if failed is None or len(listed) < failed:
            found += [failure for failure in self.progress if failure.test not in listed]
        # absl, which JAX uses, announces its tests as GoogleTest does and then reports them as unittest does.
        found = [f for f in found if f.runner != "gtest" or (f.test or "").replace(".", "::") not in listed]
        if owner := self._owner_of_partial_traceback(found):
            found = [owner if failure.test == owner.test else failure for failure in found]
        found = self._with_unattributed(
            found, list(self.unattributed)[self.unattributed_above if owner else 0 :], failed
        )
        return found if any(failure.caveat != UNCOUNTED for failure in found) else [*found, *self.excused]

    def _owner_of_partial_traceback(self, found: list[LoggedFailure]) -> LoggedFailure | None:
        """Returns the failure whose traceback the log starts in, with that traceback's messages, or None.

        Tracebacks come in the summary's order, so a paste starts in the last one before those that it names.
        """
        whole = {failure.test for failure in self._named(self.tracebacks)}
        lost = list(dict.fromkeys(takewhile(lambda test: test not in whole, self.summary_order)))
        end, owner = self.partial_traceback, next((failure for failure in found if [failure.test] == lost[-1:]), None)
        if (
            not end
            or not end.messages
            or not owner
            or (owner.error and may_be_assertion(owner.error) != may_be_assertion(end.error))
        ):
            return None
        messages = [_joined(start, part) for start in owner.messages or (Message(),) for part in end.messages]
        if not whole and (len(messages) > 1 or None in messages):
            return None
        if any(message.max_abs is not None for message in owner.messages):
            return owner
        caveat = None if whole or len(lost) == 1 else _BY_ORDER
        joined = distinct(filter(None, messages)) or end.messages
        return replace(owner, messages=joined, file=end.file, line=end.line, caveat=caveat)

    def _paired(self, ended: bool) -> list[LoggedFailure]:
        """Names the failures of `--tb=line` by pairing them with the summary's tests, in order."""
        tests = self.summary_order[-len(self.unnamed) :] if self.lost_start else self.summary_order
        caveat = _BY_ORDER if self.lost_start and not ended else None
        # A failure's last line repeats the start of its message.
        if self.lost_start and len(parts := self.unnamed[0].messages) == 2 and (joined := _joined(parts[1], parts[0])):
            self.unnamed[0] = replace(self.unnamed[0], messages=(joined,))
        if len(self.unnamed) != len(tests):
            return [replace(failure, test=None) for failure in self.unnamed if failure.messages]
        return [replace(failure, test=test, caveat=caveat) for failure, test in zip(self.unnamed, tests, strict=True)]

    def _named(self, failures: Iterable[LoggedFailure]) -> list[LoggedFailure]:
        """Gives each failure its node id. Tests of one name in several files go by file, else by order."""
        ids: dict[str | None, dict[str, None]] = defaultdict(dict)
        for mention in (*self.summaries, *self.progress):
            ids[NodeId(mention.test or "").in_file][mention.test or ""] = None
        named, turns = [], dict.fromkeys(ids, 0)
        for failure in failures:
            if options := list(ids.get(failure.test, ())):
                same_file = [test for test in options if (failure.file or "").endswith(NodeId(test).file)]
                in_turn = options[turns[failure.test] % len(options)]
                turns[failure.test] += 1
                failure = replace(failure, test=same_file[0] if len(same_file) == 1 else in_turn, runner="pytest")
            named.append(failure)
        return named

    def _with_reruns(self, found: list[LoggedFailure], ended: bool) -> list[LoggedFailure]:
        """Merges in the earlier attempts of rerun tests, and marks the tests whose attempts differ as unrepeatable."""
        final = {failure.test: failure for failure in found}
        changed: dict[str | None, LoggedFailure] = {}
        for attempt in self._named(self.reruns):
            last = final.get(attempt.test)
            if last is None:
                changed[attempt.test] = replace(attempt, unrepeatable="It failed, then passed." if ended else None)
            elif not any(message.max_abs is not None for message in last.messages):
                changed[attempt.test] = last if not attempt.messages else attempt
            elif attempt.messages and stated_numbers(attempt) != stated_numbers(last):
                changed[attempt.test] = replace(last, unrepeatable="Its numbers changed from one attempt to the next.")
        return [failure for failure in found if failure.test not in changed] + list(changed.values())

    def _with_unattributed(
        self, found: list[LoggedFailure], unattributed: list[LoggedFailure], failed: int | None
    ) -> list[LoggedFailure]:
        """Adds the messages outside any test's report, but only where the reports leave a failure unexplained."""
        known = {stated_fields(message) for failure in found for message in failure.messages}
        statements = [stated_fields(failure.messages[0]) for failure in unattributed]
        copies = known | _shortened(known | set(statements))
        # A paste may start with the end of a message that it repeats, and pytest may repeat the tolerances below one.
        copies |= {end for end in statements[:1] if any(end < other for other in known)}
        copies |= {below for above, below in pairwise(statements) if below < above}
        named = {statement for statement, failure in zip(statements, unattributed, strict=True) if failure.test}
        unattributed = [
            f
            for statement, f in zip(statements, unattributed, strict=True)
            if statement not in copies and (f.test or statement not in named)
        ]
        if failed == 0 and not found:
            return [mismatch for failure in unattributed for mismatch in uncounted_mismatches(failure)]
        bare = [failure for failure in found if _is_bare(failure)]
        if len(bare) == len(unattributed) == 1:
            return [replace(f, messages=unattributed[0].messages) if f is bare[0] else f for f in found]
        if failed is not None and len(found) - len(bare) >= failed:
            return found
        # A first line alone, such as a warning that says "are not close", is too little to go by.
        return found + [failure for failure in unattributed if stated_fields(failure.messages[0]) or not found]
