"""Triage of text held in memory, and the sample logs with their model-labelled figures."""

import io
from pathlib import Path

from tolbot.triage.logs.read import read_log
from tolbot.triage.pipeline import triage

SAMPLES = sorted((Path(__file__).parents[1] / "triage" / "samples").glob("*.log"))
FIGURES = ("mismatched", "total", "max_abs", "max_rel", "atol", "rtol", "rmse", "ref_rmse", "multiplier")


def sample(name):
    return next(path for path in SAMPLES if path.stem == name)


def report_of(*logs, given=None):
    data = (log.encode() if isinstance(log, str) else log for log in logs)
    return triage([read_log(io.BytesIO(log), f"log{number}") for number, log in enumerate(data)], given)


def outline(report):
    """Everything that a change of encoding or decoration must leave alone."""
    return [
        (finding.test, finding.cause, finding.candidate, *(getattr(finding, name) for name in FIGURES))
        for finding in report.findings
    ]


def fold(text, width):
    return "\n".join(line[at : at + width] for line in text.split("\n") for at in range(0, len(line) or 1, width))


def failed(message, test="tests/test_a.py::test_a"):
    return f"FAILED {test} - AssertionError: {message}\n"


def not_close(error, relative, *, mismatched=3, total=1000, atol=1e-5, rtol=1.3e-6, same_index=False):
    return (
        f"Tensor-likes are not close!\n\nMismatched elements: {mismatched} / {total} ({mismatched / total:.1%})\n"
        f"Greatest absolute difference: {error} at index (1,) (up to {atol} allowed)\n"
        f"Greatest relative difference: {relative} at index ({1 if same_index else 2},) (up to {rtol} allowed)"
    )
