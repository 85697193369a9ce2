"""Parses JUnit XML, as pytest, xmlrunner and GoogleTest write it, as a stream."""

import re
from collections.abc import Iterable
from xml.parsers import expat

from msgspec.structs import replace

from tolbot.model.errors import InputError
from tolbot.model.findings import Counts
from tolbot.triage.logs.body import Body
from tolbot.triage.logs.clean import clean
from tolbot.triage.logs.dedup import OVERFLOW, FailureSet, uncounted_mismatches
from tolbot.triage.logs.messages import distinct
from tolbot.triage.logs.records import Log, LoggedFailure

MAX_TAG_CHARACTERS = 16 << 20
MAX_DEPTH = 64
_PIECE = 1 << 18
_START = re.compile(r"\s*+(?:<\?xml|<!DOCTYPE test|(?:<!--.*?-->\s*+)*+<(?:\w+:)?test(?:suites?|case)\b)", re.DOTALL)
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:27|x1[bB]);")
_FAILURES = ("failure", "error", "flakyFailure", "flakyError")
_OUTPUTS = ("system-out", "system-err")


def is_junit(head: str) -> bool:
    """Returns whether a file that starts with `head` is to be read as JUnit XML."""
    return bool(_START.match(head))


def read_junit(pieces: Iterable[str], source: str) -> Log:
    """Reads the failures and counts. XML that breaks off still gives the failures before the break, with a note."""
    reader = _Reader(source)
    notes, waiting, started = [], 0, False
    try:
        for piece in pieces:
            piece = piece if started else piece.lstrip()
            started, before = started or bool(piece), reader.parser.CurrentByteIndex
            reader.parser.Parse(_FORBIDDEN.sub(lambda found: "#x1B" if found[0][0] in "\x1b&" else " ", piece))
            waiting = waiting + len(piece) if reader.parser.CurrentByteIndex == before else 0
            if waiting > MAX_TAG_CHARACTERS:
                raise reader.error(f"has a tag longer than {MAX_TAG_CHARACTERS >> 20} MiB. Give the text log instead.")
        reader.parser.Parse("", True)
    except expat.ExpatError as error:
        reader.end_case()
        problem = f"{source}:{error.lineno}: is not well-formed XML: {expat.ErrorString(error.code)}."
        if not reader.found:
            raise InputError(f"{problem} Download it again, or give the text log instead.") from None
        notes.append(f"{problem} Failures after that line were not read.")
    complete = not notes and reader.counts.tests > 0 and (reader.counts.failed > 0 or not reader.admits_failure)
    notes += [OVERFLOW] * reader.found.overflowed
    failures = list(reader.found or reader.excused)
    return Log(source=source, failures=failures, counts=reader.counts, complete=complete, notes=notes)


class _Reader:
    """The expat handlers that collect one test case at a time."""

    def __init__(self, source: str) -> None:
        self.found, self.excused, self.counts = FailureSet(), FailureSet(), Counts()
        # A suite can count an error that belongs to none of its cases.
        self.admits_failure = False
        self._source, self._depth = source, 0
        self._case: dict[str, str] | None = None
        self._failure: LoggedFailure | None = None
        self._outcome = "passed"
        self._body: Body | None = None
        self._summary = self._text = ""
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.CharacterDataHandler = self._characters
        self.parser.EntityDeclHandler = self._refuse_entity

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._source}:{self.parser.CurrentLineNumber}: {problem}")

    def _refuse_entity(self, *_: object) -> None:
        raise self.error("declares an XML entity, which JUnit XML never does. Give the file that the runner wrote.")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"is nested deeper than {MAX_DEPTH} levels. Give the file that the runner wrote.")
        tag = tag.rpartition(":")[2]
        if tag == "testcase":
            self.end_case()
            self._case, self._outcome = attributes, "passed"
        elif tag in _OUTPUTS and not self._failure:
            self._end_body()
            self._body = None if self.found else Body()
        elif self._case is None:
            self.admits_failure |= any(attributes.get(name, "").strip(" 0") for name in ("failures", "errors"))
        elif tag == "skipped" and self._outcome == "passed":
            self._outcome = "skipped"
        elif tag in _FAILURES or tag in _OUTPUTS:
            self._end_body()
            self._body, self._summary = Body(_test_id(self._case)), attributes.get("message", "")
            if tag not in _FAILURES:
                self._body.start_captured_output()
            elif not tag.startswith("flaky"):
                self._outcome = "failed"

    def _characters(self, text: str) -> None:
        if self._body:
            self._text += text
            if len(self._text) > _PIECE:
                split = self._text.rfind("\n", _PIECE // 2)
                split = split if split > 0 else len(self._text)
                self._body.add(clean(self._text[:split]))
                self._text = self._text[split:]

    def _end(self, tag: str) -> None:
        self._depth -= 1
        self._end_body()
        if tag.rpartition(":")[2] == "testcase":
            self.end_case()

    def _end_body(self) -> None:
        """Reads the failure or output element that has just ended.

        Its text is the whole report. Its `message` attribute is a shortened copy, or all there is.
        """
        if self._body is None:
            return
        self._body.add(clean(self._text))
        failure, summary = self._body.close(), clean(self._summary[:_PIECE])
        self._body, self._text = None, ""
        if failure.test is None:
            for mismatch in uncounted_mismatches(replace(failure, test=_test_id(self._case) if self._case else None)):
                self.excused.add(mismatch)
            return
        if not failure.messages and summary.strip():
            body = Body(failure.test)
            body.add(summary)
            error = failure.error or summary.strip().partition("\n")[0][:200]
            failure = replace(failure, messages=body.close().messages, error=error)
        first = self._failure or failure
        self._failure = replace(first, messages=distinct((*first.messages, *failure.messages)))

    def end_case(self) -> None:
        """Counts the open test case, if there is one, and records its failure."""
        self._end_body()
        if self._case is None:
            return
        self.counts.tests += 1
        setattr(self.counts, self._outcome, getattr(self.counts, self._outcome) + 1)
        if failure := self._failure:
            flaky = "It failed, then passed." if self._outcome != "failed" else None
            self.found.add(replace(failure, unrepeatable=flaky, runner="gtest" if _is_gtest(self._case) else "pytest"))
        self._case = self._failure = None


def _is_gtest(case: dict[str, str]) -> bool:
    return case.get("status") in ("run", "notrun")


def _test_id(case: dict[str, str]) -> str:
    """Rebuilds the test's id from a `testcase` element's attributes.

    `classname` is the module and the classes with dots between them, and only capitals tell which is which.
    """
    name, parts = case.get("name", "")[:2000], [part for part in case.get("classname", "")[:2000].split(".") if part]
    if _is_gtest(case):
        return ".".join([*parts, name])
    modules = [index for index, part in enumerate(parts) if not part[0].isupper()]
    split = modules[-1] + 1 if modules else 0
    path = [] if parts[:split] in ([], ["__main__"]) else ["/".join(parts[:split]) + ".py"]
    return "::".join([*path, *parts[split:], name]) or "(unnamed)"
