"""Removes what terminals and CI systems add to a program's output."""

import re
from collections.abc import Iterable, Iterator

from tolbot.triage.logs.unescape import unquoted_logs

# A line longer than this may be split where a block ends.
_LONGEST_LINE = 1 << 16
# pytest's JUnit XML spells the escape character `#x1B`; pasted text shows it as `^[`, `␛` or U+FFFD.
_ESCAPE_SPELLINGS = ("#x1B", "^[", "␛", "\ufffd")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,32}+[@-~]|[\]_][^\x07\x1b\n]{0,512}+(?:\x07|\x1b\\)|\(B)")
_WRAPPED_ESCAPE = re.compile(r"\x1b(?:\[[\d;]{0,32}+\n|\n\[)[\d;]{0,32}+m")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_STAMP = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d )?{_TIME}"
_PREFIXES = (
    rf" {{0,8}}+{_STAMP}(?: \d\d[OE]\+?)?(?: |$)",  # Actions, Azure, Jenkins, GitLab
    rf"\[{_STAMP}\]:? ?",
    rf"[^\t\n]{{1,200}}+\t[^\t\n]{{1,200}}+\t{_STAMP}(?: |$)",  # gh run view --log
    r"\[(?:gw|rank|default)\d{1,5}\]:? ?",  # xdist, torchrun
    r"\([\w.]{0,60} ?pid=\d{1,9}[^)\n]{0,40}\) ?",  # Ray, vLLM
    r"\#\#\[(?:error|warning|group|endgroup)\]",
    r"\#\d{1,4} \d{1,6}\.\d{1,3}(?: |$)",  # docker build
    r"[A-Za-z][\w.-]{0,60}[-_]\d{1,3} {1,40}\|(?: |$)",  # docker compose
    r" {0,8}+\d{1,5}:(?: |$)",  # ctest -V, srun -l
    r">(?: |$)|<pre>",  # a quotation
)
_PREFIX = re.compile(rf"\n(?:{'|'.join(_PREFIXES)}){{1,4}}", re.MULTILINE)
# Windows-1252's `±` is not valid UTF-8, so it was decoded as U+FFFD.
_LOST_SIGN = re.compile(r"\ufffd(?<=\s.)(?=\s)")
_LOOKALIKES = (("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n"), ("Â±", "±"), ("┬▒", "±"), ("\xa0", " "))


def clean(text: str) -> str:
    """Returns the text without escape sequences, line prefixes such as timestamps, and encoding damage.

    The result starts with a line break, so that a pattern can find the start of any line by one.
    """
    text = unquoted_logs(text)
    for old, new in _LOOKALIKES:
        if old[0] in text:
            text = text.replace(old, new)
    text = _LOST_SIGN.sub("±", text) if "\ufffd" in text else text
    for spelling in _ESCAPE_SPELLINGS:
        if spelling[0] in text:
            text = text.replace(f"{spelling}[", "\x1b[")
    if "\x1b" in text:
        text = _WRAPPED_ESCAPE.sub("\n", _ESCAPE.sub("", text))
    return _PREFIX.sub("\n", text if text.startswith("\n") else f"\n{text}")


def blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Yields cleaned text in blocks of whole lines, split at an empty line where one is near."""
    rest = ""
    for piece in pieces:
        text = rest + piece
        if len(text) < _LONGEST_LINE:
            rest = text
            continue
        splits = (text.rfind(end, -_LONGEST_LINE) for end in ("\n\n", "\n", "\r"))
        split = next((split for split in splits if split > 0), len(text))
        rest = text[split:]
        yield clean(text[:split].removesuffix("\r"))
    yield clean(rest)
