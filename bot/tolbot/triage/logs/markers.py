"""Finds markers: the lines by which pytest, unittest, GoogleTest and the dynamo benchmarks say whose output follows."""

import re

from tolbot.model.device_specs import CPU, DEVICES
from tolbot.model.findings import Counts

# Logs also come from devices that tolbot can't run on. A name that has both an accelerator and "cpu" means the first.
DEVICE_NAMES = sorted([*DEVICES, "xpu", "mps", "hpu", "mtia"], key=lambda name: name == CPU.name)
# A node id may hold spaces, and a hard wrap, between its brackets.
_PARAMETERS = r"\[(?:[^\n]{0,2000}?|[^\n]{0,2000}+\n[^\n]{0,2000}?)\](?= -\s| [A-Z]{4}| <- | *+$| ++[\[(])"
_NODE = rf"[^\s\[]{{1,500}}+(?:{_PARAMETERS})?+"
_GAP = r"\s{1,4}+(?:\[[\d.]{1,12}s\]\s{1,4})?"
_FAILED = rf"(?:FAILED|SUBFAIL(?:ED)?(?:\[.{{0,200}}?\])? ?(?:\(.{{0,200}}?\))?){_GAP}"
_FILE = r"[^\s:]{1,500}\.py(?:::| - | *$)"
# A table of tests and their messages, as issues have them.
_ROW = r"\| {0,200}+(?=[^\s:]{1,500}+::\S{1,2000}+ {1,500}+\| {0,500}+\w{0,40}(?:Error|Exception))"
_OUTCOME = r"(?:failed|passed|skipped|errors?|xfailed|xpassed|warnings?|deselected|rerun|subtests? \w{1,9})"
_KINDS = {
    "part": r"={3,200}+ (?P<part>[A-Za-z][A-Za-z \d]{3,60})\s={1,200}+ *$",
    "tally": rf"(?:={{1,200}}+ )?(?P<tally>\d{{1,9}} {_OUTCOME}(?:, \d{{1,9}} {_OUTCOME}){{0,12}})"
    r"(?: in [\d.]{1,12} ?s.{0,200}| ={1,200}+)",
    "stopped": r"!{3,200}+ (?:KeyboardInterrupt|Interrupted|_pytest\.outcomes\.Exit|stopping after).{0,200}",
    "captured": r"-{3,200}+ (?P<captured>Captured) .{0,200}",
    "header": r"_{1,200}+(?: |\n(?=test|Test))(?!_ )(?P<header>\S.{0,2000}?|\S.{0,2000}+\n.{0,2000}?)"
    r"\s{1,2}_{1,200}+ *$",
    # Logging has ERROR lines too, so there the id must start with a file.
    "summary": rf"(?:{_FAILED}(?=\S{{0,500}}::|[tT]est|\S{{1,500}}+\n\S{{0,500}}::)|ERROR{_GAP}(?={_FILE})|{_ROW})"
    rf"(?P<summary>(?:[^\s:]{{1,500}}+\n(?=\S{{0,500}}::))?{_NODE})",
    "worker": rf"\[ {{0,2}}\d{{1,3}}%\] (?:FAILED|ERROR) (?P<worker>{_NODE})",
    "progress": rf"(?P<progress>[^\s:]{{1,500}}+::{_NODE}) (?:<- \S{{1,300}} )?(?:FAILED|ERROR)\b",
    "case": r"(?:FAIL|ERROR)(?: \[[\d.]{1,12}s\])?: "
    r"(?P<case>(?=[\w.]{0,200}test)(?:[^\s(]{1,500}+(?:\n\w{1,500}+)?\s{0,2}\([\w.\n]{1,500}+\)|\w{1,500}+$))",
    "ran": r"Ran (?P<ran>\d{1,9}) tests? in [\d.]{1,12}s\s{1,40}(?P<result>OK|FAILED)(?P<details>.{0,200})",
    "gtest": r"\[ {0,8}(?P<state>RUN|OK|FAILED|SKIPPED) {0,8}\] "
    r"(?P<gtest>[\w/]{1,300}+\.[\w/]{1,300}+(?:(?<=/)\n\w{1,300}+)?)",
    "gtests": r"\[={10}\] (?P<starting>Running )?\d{1,9} tests? from",
    # GitHub writes "Error: " over the start of a line that follows a carriage return.
    "model": rf"(?:(?:Error: )?(?P<device>{'|'.join(DEVICE_NAMES)})"
    r" {1,3}(?:train|eval)|Error: (?:ain|al)) {1,3}"
    r"(?P<model>[\w./+-]{1,200}+)(?=  | ?$| (?:[\[EWS]|pass|fail))",
    "crash": r"(?P<crash>(?:[A-Z]:)?[/\\][^\s:]{1,500}+:\d{1,9}): ",
}
_MARKER = re.compile(
    r"\n[ \t]{0,8}+(?:" + "|".join(f"(?:{pattern})(?P<_{kind}>)" for kind, pattern in _KINDS.items()) + ")",
    re.MULTILINE,
)
find_markers = _MARKER.finditer


def kind_of(marker: re.Match[str]) -> str:
    """Returns the key of `_KINDS` whose pattern matched."""
    return (marker.lastgroup or "").removeprefix("_")


def unwrapped(name: str) -> str:
    """Joins a hard-wrapped name. A wrap after a comma most likely took a space with it, as in `test_a[(2, 3)]`."""
    return "".join(f"{line} " if line.endswith(",") else line for line in map(str.strip, name.split("\n"))).strip()


def header_name(header: str) -> str:
    """Converts a traceback's header, `TestA.test_b[0.5] (i=1)`, to the end of its node id: `TestA::test_b[0.5]`."""
    header = re.sub(r"^ERROR (?:at \w+ of|collecting) ", "", unwrapped(header))
    name, rest = re.split(r"(?=[\[ ]|$)", header, maxsplit=1)
    if name.endswith(".py"):
        return name
    parameters = re.sub(r"(?<=\])(?: \[.*\])?(?: \(.*\))?$", "", rest) if rest.startswith("[") else ""
    return name.replace(".", "::") + parameters


def case_name(case: str) -> str:
    """Converts unittest's `test_b (module.TestA)`, or `test_b (module.TestA.test_b)`, to `TestA::test_b`."""
    method, _, path = unwrapped(case).removesuffix(")").partition("(")
    method = method.strip()
    return f"{path.removesuffix(f'.{method}').rpartition('.')[2]}::{method}".removeprefix("::")


def summary_message(rest: str) -> str:
    """Returns the message after a summary's node id. A truncated one loses its last word, maybe half a number."""
    message = rest.removeprefix(" -").strip(" \t|" if rest.lstrip().startswith("|") else " \t")
    return f"{message.rpartition(' ')[0] or message} …" if message.endswith("...") else message


def pytest_counts(tally: str) -> Counts:
    """Parses pytest's closing line. Errors count as failed, and expected failures as skipped."""
    seen = {word.removesuffix("s"): int(number) for number, word in re.findall(r"(\d+) (\w+)", tally)}
    failed = seen.get("failed", 0) + seen.get("error", 0)
    passed, skipped = seen.get("passed", 0) + seen.get("xpassed", 0), seen.get("skipped", 0) + seen.get("xfailed", 0)
    return Counts(tests=failed + passed + skipped, passed=passed, failed=failed, skipped=skipped)


def unittest_counts(marker: re.Match[str]) -> Counts:
    """Parses unittest's closing lines. Errors count as failed, and expected failures as skipped."""
    seen = {word.strip(): int(number) for word, number in re.findall(r"([a-z ]+)=(\d{1,9})", marker["details"])}
    failed = max(seen.get("failures", 0) + seen.get("errors", 0), marker["result"] == "FAILED")
    tests, skipped = int(marker["ran"]), seen.get("skipped", 0) + seen.get("expected failures", 0)
    return Counts(tests=tests, passed=max(tests - failed - skipped, 0), failed=failed, skipped=skipped)
