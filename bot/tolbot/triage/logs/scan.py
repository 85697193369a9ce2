"""Walks a text log from marker to marker, and gives each stretch of text to the test that it belongs to."""

import re
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tolbot.model.findings import Counts
from tolbot.model.node_id import NodeId
from tolbot.triage.logs import markers
from tolbot.triage.logs.body import UNNAMED, Body
from tolbot.triage.logs.dedup import MOST_FAILURES, OVERFLOW, FailureSet, PytestRun, uncounted_mismatches
from tolbot.triage.logs.messages import distinct
from tolbot.triage.logs.readers import dynamo
from tolbot.triage.logs.records import Log, LoggedFailure, Message

Marker = re.Match[str]
Keep = Callable[[LoggedFailure], None]
_EXCUSED_PARTS = ("PASSES", "XPASSES", "XFAILURES", "warnings summary")
_LONGEST_TRACEBACK = 1 << 18
# Only --tb=line puts an exception's message after a file and a line.
_CRASH = re.compile(r"[\w.]{0,100}(?:Error|Exception|Failed):|assert ")
_REST_OF_ID = re.compile(r"\n *(\S{1,500}+)(?=( -\s)| *$)", re.MULTILINE)
# pytest-pspec puts a class's docstring in place of its name.
_AFTER_DOCSTRING = re.compile(r"\n(?: .{0,200}\n){1,10}? +::(\S{1,500}+)")


def scan(blocks: Iterable[str], source: str) -> Log:
    """Reads the failures and counts of a text log from its cleaned blocks."""
    scanner = _Scanner()
    for block in blocks:
        scanner.feed(block)
    return scanner.finish(source)


def _discard(failure: LoggedFailure) -> None:
    pass


def _sum(first: Counts, second: Counts) -> Counts:
    return Counts(**{name: getattr(first, name) + getattr(second, name) for name in Counts.__struct_fields__})


class _Scanner:
    """A state machine over a log's markers, with an `_on_<kind>` handler for each kind of marker.

    A handler that reads past its marker returns the position at which to go on.
    """

    def __init__(self) -> None:
        self._found, self._run, self._counts = FailureSet(), PytestRun(), Counts()
        self._part = ""
        self._running = self._cut_off = self._overflowed = False
        # dynamo's messages that no model has claimed yet.
        self._unclaimed: tuple[Message, ...] = ()
        self._body: Body | None = Body()
        self._keep: Keep = self._keep_unattributed
        # A paste may start inside a traceback, so the text above the first marker is also read as one.
        self._partial_traceback: Body | None = Body("(partial traceback)")
        self._partial_size = 0

    def feed(self, block: str) -> None:
        position = 0
        for marker in markers.find_markers(block):
            kind = markers.kind_of(marker)
            if marker.start() < position or not self._is_real_marker(kind, marker):
                continue
            self._add(block[position : marker.start()])
            if self._partial_traceback and kind != "captured":
                self._end_partial_traceback(self._partial_traceback, kind)
            position = getattr(self, f"_on_{kind}")(marker) or marker.end()
        self._add(block[position:])
        if self._body and self._body.test is None:
            self._keep(LoggedFailure(messages=tuple(self._body.messages())))

    def finish(self, source: str) -> Log:
        self._end_run(None)
        notes = [OVERFLOW] if self._overflowed or self._found.overflowed else []
        complete = self._counts.tests > 0 and not self._cut_off
        return Log(source=source, failures=list(self._found), counts=self._counts, complete=complete, notes=notes)

    def _is_real_marker(self, kind: str, marker: Marker) -> bool:
        """Returns whether a line that looks like a marker is one at this point of the log.

        Under -s, FAILED stands alone above the next test's name, just as if a summary line had been wrapped.
        """
        if kind == "summary" and marker[0].lstrip().startswith(("FAILED\n", "ERROR\n")):
            return self._part != "test session starts"
        if kind == "crash" and self._partial_traceback:
            return bool(_CRASH.match(marker.string, marker.end()))
        return kind != "crash" or (self._body is not None and self._body.test == UNNAMED)

    def _add(self, text: str) -> None:
        if self._body:
            self._body.add(text)
        if self._partial_traceback:
            self._partial_traceback.add(text)
            self._partial_size += len(text)
            self._partial_traceback = self._partial_traceback if self._partial_size < _LONGEST_TRACEBACK else None

    def _end_partial_traceback(self, body: Body, kind: str) -> None:
        """Decides, by the kind of the log's first marker, whether the text above it may be the end of a failure."""
        self._partial_traceback = None
        if kind == "crash":
            self._body, self._run.lost_start = body, True
        elif kind in ("header", "part"):
            self._begin_unattributed()
            self._run.partial_traceback, self._run.unattributed_above = body.close(), len(self._run.unattributed)

    def _begin(self, body: Body | None, keep: Keep = _discard) -> None:
        """Closes the open body and starts `body`, whose failure will go to `keep`. None skips the text that follows."""
        if self._body:
            self._keep(self._body.close())
        self._body, self._keep = body, keep

    def _begin_unattributed(self) -> None:
        """Starts reading text that belongs to no test."""
        self._begin(Body(), self._keep_unattributed)

    def _keep_unattributed(self, failure: LoggedFailure) -> None:
        for message in failure.messages:
            self._run.unattributed.add(LoggedFailure(test=message.test, messages=(message,)))
        if from_dynamo := [message for message in failure.messages if message.dynamo]:
            self._unclaimed = distinct((*self._unclaimed, *from_dynamo))

    def _excuse(self, failure: LoggedFailure) -> None:
        """Sets aside the mismatches of a test that the runner didn't count as failed."""
        for mismatch in uncounted_mismatches(failure):
            self._run.excused.add(mismatch)

    def _end_run(self, counts: Counts | None) -> None:
        """Ends one run of a test runner. `counts` are its closing counts, or None if it printed none."""
        self._begin_unattributed()
        for failure in self._run.failures(counts.failed if counts else None):
            self._found.add(failure)
        self._overflowed |= self._run.overflowed
        self._cut_off |= self._running and counts is None
        self._counts = _sum(self._counts, counts or self._run.counts)
        self._run, self._part, self._running = PytestRun(), "", False
        self._unclaimed = ()

    def _count(self, counts: Counts) -> None:
        self._run.counts = _sum(self._run.counts, counts)

    # pytest

    def _on_part(self, marker: Marker) -> None:
        if marker["part"] == "test session starts":
            self._end_run(None)
            self._running = True
        self._part = marker["part"]
        if self._run.lost_start and self._part in ("ERRORS", "FAILURES"):  # The failures had not begun after all.
            for failure in self._run.unnamed:
                self._keep_unattributed(failure)
            self._run.lost_start, self._run.unnamed = False, []
        if self._part == "FAILURES":
            self._begin_unnamed()
        elif self._part in _EXCUSED_PARTS:
            self._begin(Body(), self._excuse)
        else:
            self._begin_unattributed()

    def _on_header(self, marker: Marker) -> None:
        kept = self._run.reruns if self._part == "RERUNS" else self._run.tracebacks
        name = markers.header_name(marker["header"])
        if kept.overflowed:
            self._begin(None)
        elif self._part in _EXCUSED_PARTS:
            self._begin(Body(), lambda failure: self._excuse(replace(failure, test=name)))
        else:
            sure = self._part in ("FAILURES", "ERRORS", "RERUNS")
            self._begin(Body(name), lambda f: self._keep_traceback(f, kept, sure))

    def _keep_traceback(self, failure: LoggedFailure, kept: FailureSet, sure: bool) -> None:
        """Keeps the text below a header only if it shows a failure.

        Other tools print such headers too, and pytest ends a test with failed subtests with an empty one.
        """
        if failure.messages or failure.error or (sure and failure.file):
            kept.add(failure)

    def _on_captured(self, marker: Marker) -> None:
        for body in (self._body, self._partial_traceback):
            if body and body.test:
                body.start_captured_output()

    def _begin_unnamed(self) -> None:
        self._begin(Body(UNNAMED), self._keep_unattributed)

    def _on_crash(self, marker: Marker) -> int:
        """Ends an unnamed failure at its `file:line: message` line, as `--tb=line` prints it."""
        end = marker.string.find("\n", marker.end())
        end = len(marker.string) if end < 0 else end
        self._add(f"\n{marker.string[marker.end() : end]}")
        self._keep = self._run.unnamed.append if len(self._run.unnamed) < MOST_FAILURES else _discard
        self._begin_unnamed()
        return end

    def _on_summary(self, marker: Marker) -> int:
        test, end, text = markers.unwrapped(marker["summary"]), marker.end(), marker.string
        self._begin(None)
        if test.endswith("::") and (method := _AFTER_DOCSTRING.match(text, end)):
            test, end = test + method[1], method.end()
        rest = _REST_OF_ID.match(text, end)
        if rest and (rest[2] or NodeId(test + rest[1]).in_file in self._run.tracebacks.names):
            test, end = test + rest[1], rest.end()
        self._begin(Body(test), self._run.summaries.add)
        if "ERROR" not in marker[0][:16] and "contains " not in text[end : end + 12]:
            self._run.summary_order += [test] * (len(self._run.summary_order) < MOST_FAILURES)
        first = text[end : end + 2000].partition("\n")[0]
        self._add(f"\n{markers.summary_message(first)}")
        return end + len(first)

    def _on_progress(self, marker: Marker) -> None:
        self._run.progress.add(LoggedFailure(test=markers.unwrapped(marker["progress"] or marker["worker"])))

    _on_worker = _on_progress

    def _on_tally(self, marker: Marker) -> None:
        self._end_run(markers.pytest_counts(marker["tally"]))

    def _on_stopped(self, marker: Marker) -> None:
        self._cut_off = True

    # unittest

    def _on_case(self, marker: Marker) -> None:
        self._begin(Body(markers.case_name(marker["case"]), "unittest"), self._run.tracebacks.add)

    def _on_ran(self, marker: Marker) -> None:
        if not self._running:
            self._end_run(markers.unittest_counts(marker))

    # GoogleTest

    def _on_gtest(self, marker: Marker) -> None:
        test, state = markers.unwrapped(marker["gtest"]), marker["state"]
        if state == "RUN":
            self._begin(Body(test, "gtest"), self._keep_unfinished)
        elif self._body and self._body.test == test:
            outcome = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}[state]
            self._count(Counts(tests=1, **{outcome: 1}))
            self._keep = self._run.tracebacks.add if state == "FAILED" else self._excuse
            self._begin_unattributed()
        elif state == "FAILED":
            self._begin_unattributed()
            self._run.progress.add(LoggedFailure(test=test, runner="gtest"))

    def _on_gtests(self, marker: Marker) -> None:
        self._running = bool(marker["starting"])

    def _keep_unfinished(self, failure: LoggedFailure) -> None:
        self._run.tracebacks.add(replace(failure, error=failure.error or "It began and never ended."))

    # The dynamo benchmarks

    def _on_model(self, marker: Marker) -> None:
        body = Body(marker["model"], "dynamo", marker["device"])
        self._begin(body, lambda failure: self._keep_model(failure, body))

    def _keep_model(self, failure: LoggedFailure, body: Body) -> None:
        """Records one model's outcome, with the messages that belong to it.

        Numbers go to stderr and names to stdout, so the numbers may stand above the name or below the status.
        """
        status, before, after, self._unclaimed = body.status, self._unclaimed, body.after_status, ()
        if not failure.messages and before and status in (None, *dynamo.INACCURATE):
            failure = replace(failure, messages=before)
        elif not failure.messages and status not in dynamo.PASSED:
            failure, after = replace(failure, messages=after), ()
        self._keep_unattributed(LoggedFailure(messages=after))
        if status in dynamo.PASSED:
            self._count(Counts(tests=1, passed=1))
            self._excuse(failure)
        elif status or failure.messages:
            self._count(Counts(tests=1, failed=1))
            unrepeatable = "Two eager runs differ." if status in dynamo.UNREPEATABLE else None
            self._run.tracebacks.add(replace(failure, error=failure.error or status, unrepeatable=unrepeatable))
        else:
            self._cut_off = True
