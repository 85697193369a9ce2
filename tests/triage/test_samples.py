"""Logs whose numbers are known, as they are and as CI systems, terminals and editors change them."""

import contextlib
import gzip
import json
import random
import re
import textwrap

import pytest

from support.logs import FIGURES, SAMPLES, fold, outline, report_of, sample
from tolbot.model.errors import InputError
from tolbot.report.render import render
from tolbot.triage.logs import body, clean, decode


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_every_failure_is_read_and_decided(path):
    failures = json.loads(path.with_suffix(".json").read_text())["failures"]
    findings = report_of(path.read_bytes()).findings
    assert len(findings) == len(failures)
    for failure in failures:
        (finding,) = [finding for finding in findings if finding.test.endswith(failure["test"])]
        stated = {name: failure[name] for name in FIGURES if failure[name] is not None}
        assert {name: getattr(finding, name) for name in stated} == stated
        assert finding.suggestion is None
        assert failure["bump"] in ("unclear", "yes" if finding.candidate else "no")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_paste_that_starts_anywhere_adds_no_finding(path):
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    whole = len(report_of("".join(lines)).findings)
    for start in range(len(lines)):
        assert len(report_of("".join(lines[start:])).findings) <= whole, start


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


CHANGES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "mojibake": lambda text: text.encode().decode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "actions": prefixed("2026-01-02T03:04:05.6789012Z "),
    "gh run view": prefixed("test (a100)\tRun pytest\t2026-01-02T03:04:05.6789012Z "),
    "jenkins": prefixed("[2026-01-02T03:04:05.678Z] "),
    "clock": prefixed("03:04:05  "),
    "gitlab": prefixed("2026-01-02T03:04:05.678901Z 01O "),
    "xdist": prefixed("[gw3] "),
    "torchrun": prefixed("[rank0]: "),
    "docker build": prefixed("#12 31.07 "),
    "docker compose": prefixed("tests-1  | "),
    "ctest": prefixed("17: "),
    "quoted": prefixed("> "),
    "indented": prefixed("    "),
    "colour": lambda text: "".join(f"\x1b[1;31m{line}\x1b[0m\n" for line in text.splitlines()),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last line end": str.rstrip,
    "repeated": lambda text: text * 3,
    "buried": lambda text: "building wheel\n" * 3000 + text + "uploading\n" * 3000,
}


@pytest.mark.parametrize("change", CHANGES)
def test_decoration_changes_nothing(change):
    for path in SAMPLES:
        text = path.read_text(encoding="utf-8")
        assert outline(report_of(CHANGES[change](text))) == outline(report_of(text)), path.name


def fold_at_spaces(text, width):
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(line) for line in text.split("\n"))


@pytest.mark.parametrize("wrap", [fold, fold_at_spaces])
def test_hard_wraps_change_nothing(wrap):
    for path in SAMPLES:
        text = path.read_text(encoding="utf-8")
        expected = outline(report_of(text))
        for width in range(60, 135):
            assert outline(report_of(wrap(text, width))) == expected, (path.name, width)


def test_a_message_may_lie_across_the_pieces_that_are_read(monkeypatch):
    monkeypatch.setattr(decode, "PIECE", 1 << 16)
    text = sample("legacy-power-bug-and-noise").read_text()
    expected = outline(report_of(text))
    for boundary in (clean._LONGEST_LINE, body._LARGEST):
        for before in range(0, len(text), 97):
            padded = "x" * (boundary - before) + "\n" + text + "uploading\n" * 7000
            assert outline(report_of(padded)) == expected, (boundary, before)


def test_cut_and_shuffled_logs_never_crash_or_hang():
    random_ = random.Random(6)
    logs = [path.read_bytes() for path in SAMPLES]
    logs.append(b'<testsuite><testcase name="t"><failure>' + logs[0] + b"</failure></testcase></testsuite>")
    odd = [b"nan", b"inf", b"-1", b"0", b"1e999", b"1e-999", b"9" * 70, b"1.5", b"\xff\x00", b"[", b"\x1b[", b"\n"]
    candidates = 0
    for _ in range(1500):
        data = b"".join(random_.sample(logs, random_.randint(1, 3)))
        separator = random_.choice([b"\n", b" "])
        parts = data.split(separator)
        for _ in range(random_.randint(0, 12)):
            one, other = random_.randrange(len(parts)), random_.randrange(len(parts))
            parts[one], parts[other] = parts[other], random_.choice([parts[one], random_.choice(odd)])
        if random_.random() < 0.3:
            random_.shuffle(parts)
        data = separator.join(parts)
        with contextlib.suppress(InputError):
            data = data[random_.choice([0, random_.randrange(len(data))]) :][: random_.randrange(4000)]
            report = report_of(data)
            assert json.loads(render(report, "json"))["verdict"] == "fail" or not re.search(rb"FAIL|Error|iffer", data)
            assert not any(finding.suggestion for finding in report.findings)
            candidates += any(finding.candidate for finding in report.findings)
    assert candidates > 100
