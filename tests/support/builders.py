"""Small, consistent results for tests that need no torch. Keyword arguments override any field."""

import math

from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.results import Failure, Machine, Results, Run, TestResult
from tolbot.model.scores import Score
from tolbot.model.spans import SourceSpan
from tolbot.model.stats import Point, Stats, json_float
from tolbot.model.tolerances import Tolerances

TEST = "tests/test_conv.py::test_conv3d[same]"
CHECK = "assert_close(actual, expected)"
CODE = Tolerance(0.005, 0.0)


def stats(max_abs=0.0324, **fields):
    defaults = {
        "shape": (4, 72),
        "total": 288,
        "mismatched": 161,
        "max_abs": max_abs,
        "max_rel": max_abs / 0.5,
        "rmse": max_abs / 4,
        "expected_rms": 10.0,
        "expected_max": 40.0,
        "abs_at": Point((1, 2), 33.4 + max_abs, 33.4),
    }
    return Stats(**defaults | fields)


def diagnosis(cause="rounding", proposed=0.05, **fields):
    """`proposed` is an atol, a Tolerance or None. Only rounding and unverified causes get one."""
    cause = Cause(cause)
    if not cause.is_rounding and cause is not Cause.UNVERIFIED:
        proposed = None
    defaults = {
        "explanation": f"Diagnosed as {cause}.",
        "against": CODE,
        "proposed": Tolerance(proposed, 0.0) if isinstance(proposed, int | float) else proposed,
        "confirmed": cause.is_rounding and proposed is not None,
        "inputs": 16,
        "confirmations": 8,
        "precision": "TF32",
    }
    return Diagnosis(cause=cause, **defaults | fields)


def check(error=0.001, *, atol=CODE.atol, name=CHECK, **fields):
    """A check whose greatest difference is `error`. It passes if that is within `atol`."""
    passed = error <= atol
    defaults = {
        "comparator": "assert_close",
        "file": "tests/test_conv.py",
        "line": 12,
        "dtype": "float32",
        "device": "cuda",
        "mode": "tf32",
        "passed": passed,
        "tolerance": Tolerance(atol, 0.0),
        "origin": "entry" if fields.get("replaced") else "code",
        "stats": stats(error, mismatched=0 if passed else 161),
    }
    return Check(name=name, **defaults | fields)


def failing(cause="rounding", error=0.0324, proposed=0.05, **fields):
    """A failing check with a diagnosis, or with none if `cause` is None."""
    return check(error, **{"diagnosis": cause and diagnosis(cause, proposed)} | fields)


def nonfinite(kind="nan", count=3, **fields):
    return check(math.inf, stats=stats(0.001, mismatched=count, nonfinite=count, nonfinite_kind=kind), **fields)


def case(*checks, id=TEST, **fields):
    """A test that fails if one of its checks does, and that was replayed to its end."""
    failed = any(not one.passed and not one.discarded for one in checks)
    outcome = fields.pop("outcome", "failed" if failed or fields.get("failure") else "passed")
    failure = Failure(kind="check", message="Tensor-likes are not close!", finished=True)
    defaults = {"line": 10, "failure": failure if outcome == "failed" else None}
    return TestResult(id=id, outcome=outcome, checks=list(checks), **defaults | fields)


def machine(**fields):
    defaults = {"device": "cuda", "chip": "a100", "name": "NVIDIA A100", "torch": "2.13.0", "driver": "570.86"}
    return Machine(**defaults | fields)


def results(*tests, target="a100-tf32", complete=True, problem=None, **run):
    """Other keyword arguments are fields of the Run."""
    run = Run(target=target, **{"mode": "tf32", "commit": "4f2a9c1" + "0" * 33, "machine": machine()} | run)
    return Results(complete=complete, problem=problem, run=run, tests=list(tests))


def entry(atol=0.05, *, test=TEST, **fields):
    limits = {} if "waive" in fields or "multiplier" in fields else {"atol": atol, "rtol": 0.0}
    return Entry(test=test, **{"reason": "measured"} | limits | fields)


def tolerances(*entries):
    return Tolerances(entries)


def score(value, limit=0.93, *, side="at-least", name="accuracy", label="", line=12, **fields):
    """A check of `accuracy >= limit`, or `<= limit`."""
    number = SourceSpan("tests/test_conv.py", (line, 23), (line, 27), repr(limit))
    slope, passed = (-1.0, value >= limit) if side == "at-least" else (1.0, value <= limit)
    one = Score(
        name=name,
        label=label,
        value=json_float(value),
        passed=passed,
        side=side,
        limit=limit,
        number=number,
        slope=slope,
    )
    defaults = {"comparator": "score", "stats": None, "governed": False, "passed": passed, "scores": [one]}
    return check(0.0, atol=0.0, name=f"bound({name})", line=line, **defaults | fields)
