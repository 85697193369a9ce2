"""Reads the part of a log that belongs to one test, or to none, as it arrives, so that its size doesn't matter."""

import re

from tolbot.triage.logs.messages import PHRASES, distinct, read_messages, regions
from tolbot.triage.logs.phrases import Phrase
from tolbot.triage.logs.readers import aiter, dynamo
from tolbot.triage.logs.records import LoggedFailure, Message, Runner

# Stands for the name of a test under --tb=line, which prints neither names nor source code.
UNNAMED = "?"
_LARGEST = 1 << 18
_ONLY_LOGGED = "The test logged these numbers, and may have failed for another reason."
# pytest marks the exception's lines with E. Lines below one, up to an empty line, are its hard wraps.
_MARKED = re.compile(r"\n {0,8}E(?: {3}.*| *$)(?:\n *\S.*)*+", re.MULTILINE)
_MARK = re.compile(r"\n {0,8}E(?: {3,}| *$)", re.MULTILINE)
_EXCEPTION = re.compile(r"\n *+((?:[\w.]{0,100}(?:Error|Exception|Exit|Interrupt)\b|Failed:|assert ).{0,200})")
_FRAMES = (
    re.compile(r'\n *+File "(?P<file>[^"\n]{1,300})", line (?P<line>\d{1,9}), in test'),
    re.compile(r"\n *+(?P<file>[^\s:]{1,300}\.(?:py|cc|cpp|cu|h)):(?P<line>\d{1,9}):(?: (?!in (?!test))|\n)"),
)
_STATUSES = (*dynamo.PASSED, *dynamo.UNREPEATABLE, *dynamo.FAILED)
_STATUS = re.compile(rf"(?:\n ?|  |\A )({'|'.join(_STATUSES)}) *(?=\n|\Z)")


class Body:
    """A reader for one test's part of a log. `add` feeds it text, and `close` returns the failure."""

    def __init__(self, test: str | None = None, runner: Runner = "pytest", device: str | None = None) -> None:
        self.test, self.runner, self.device = test, runner, device
        self.status: str | None = None
        # The messages after a model's status. If stdout and stderr were buffered apart, they are the next model's.
        self.after_status: tuple[Message, ...] = ()
        self._texts: list[str] = []
        self._size = 0
        self._marked = self._captured = False
        self._messages: list[Message] = []
        self._error: str | None = None
        self._caveat: str | None = None
        self._frame: tuple[str, int] | None = None

    def add(self, text: str) -> None:
        self._texts.append(text)
        self._size += len(text)
        if self._size > _LARGEST:
            text = self._take()
            split = _safe_split(text)
            self._read(text[:split])
            self._texts, self._size = [text[split:]], len(text) - split

    def start_captured_output(self) -> None:
        """Marks the text that follows as the test's captured output.

        What a test printed is not its failure, except for dynamo and aiter, which log their numbers and return.
        """
        self._read(self._take())
        self._captured = True

    def messages(self) -> list[Message]:
        """Returns the messages read so far, and forgets them. This is for text that belongs to no test."""
        found, self._messages = self._messages, []
        return found

    def close(self) -> LoggedFailure:
        self._read(self._take())
        file, line = self._frame or (None, None)
        return LoggedFailure(
            test=self.test,
            runner=self.runner,
            messages=distinct(self._messages) if self.test else tuple(self._messages),
            error=self._error,
            file=file,
            line=line,
            device=self.device,
            caveat=self._caveat,
        )

    def _take(self) -> str:
        """Returns the buffered text, and empties the buffer."""
        text, self._texts, self._size = "".join(self._texts), [], 0
        return text

    def _read(self, text: str) -> None:
        if not text or text.isspace():
            return
        if self._captured:
            if not any(message.max_abs is not None for message in self._messages):
                self._collect_messages(text, dynamo.PHRASES)
                if may_be_assertion(self._error) and (logged := read_messages(text, aiter.PHRASES)):
                    self._messages += logged
                    self._caveat = _ONLY_LOGGED
            return
        if self.runner == "dynamo":
            self._read_model(text)
            return
        if self.test is None:
            self._collect_messages(_MARK.sub("\n", text), PHRASES)
            return
        self._find_frame(text)
        # Beside marked lines, the rest is source code and local variables, which may quote any message.
        if self.test == UNNAMED:
            text = _MARK.sub("\n", text)
        elif self.runner == "pytest" and (marked := _MARKED.findall(text)):
            if not self._marked:
                self._marked, self._messages = True, []
            text = _MARK.sub("\n", "\n".join(marked))
        elif self._marked:
            return
        self._error = next(reversed(_EXCEPTION.findall(text)), self._error)
        self._collect_messages(text, PHRASES)

    def _read_model(self, text: str) -> None:
        """Reads a dynamo benchmark's output for one model, keeping apart the messages that follow its status."""
        self._find_frame(text)
        self._error = next(reversed(_EXCEPTION.findall(text)), self._error)
        end = 0 if self.status else len(text)
        for status in _STATUS.finditer(text):
            self._messages += self.after_status
            self.status, self.after_status, end = status[1], (), status.end()
        self._collect_messages(text[:end], PHRASES)
        if text[end:].strip():
            self.after_status = distinct((*self.after_status, *read_messages(text[end:])))

    def _find_frame(self, text: str) -> None:
        """Records the file and line of the test's own traceback frame, unless one is known already."""
        frames = (pattern.search(text) for pattern in _FRAMES)
        self._frame = self._frame or next(((frame["file"], int(frame["line"])) for frame in frames if frame), None)

    def _collect_messages(self, text: str, phrases: list[Phrase]) -> None:
        self._messages += read_messages(text, phrases)
        if self.test:
            self._messages = list(distinct(self._messages))


def may_be_assertion(error: str | None) -> bool:
    """Returns whether an exception's first line is, or may be, that of a failed assertion."""
    return (error or "assert").lower().startswith("assert")


def _safe_split(text: str) -> int:
    """Returns an offset at which a long text can be split without splitting a message."""
    tail = len(text) - _LARGEST // 4
    start, end = (regions(text[tail:]) or [(0, 0)])[-1]
    if tail + end < len(text):
        return len(text)
    if start:
        return max(text.rfind("\n", tail, tail + start), tail)
    return max(text.rfind("\nAssertionError", tail), text.rfind("\n\n\n", tail), tail)
