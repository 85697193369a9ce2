"""How often a score that misses its limit gets an edit, in a seeded simulation through the real judge.

python benchmarks/scores.py [TRIALS] [SEED]

Each trial draws a history of 50 values, puts the limit two of their standard deviations below their mean, and draws a
value that misses it. Exits 1 unless at most 1% of drops of six get an edit, and 95% of misses by noise do.
"""

import random
import statistics
import sys

from tolbot.judge.pipeline import judge
from tolbot.judge.scores.history import history_after, listed
from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.results import Failure, Results, Run, TestResult
from tolbot.model.scores import Limits, PastValue, Score, ScoreHistory
from tolbot.model.spans import SourceSpan
from tolbot.model.tolerances import Tolerances

TEST, MEAN, QUESTIONS = "test_eval.py::test_accuracy", 0.9, 400
STD = (MEAN * (1 - MEAN) / QUESTIONS) ** 0.5


def results(value, limit, history=(), commit=None):
    number = SourceSpan("test_eval.py", (3, 23), (3, 28), repr(limit))
    check = Check(
        name="bound(accuracy)", comparator="score", file="test_eval.py", line=3, dtype="float64", device="cpu",
        mode="strict", passed=value >= limit, tolerance=Tolerance(), origin="code", governed=False,
        scores=[Score(name="accuracy", value=value, passed=value >= limit, side="at-least", limit=limit,
                      number=number, slope=-1.0)],
    )  # fmt: skip
    failure = None if check.passed else Failure(kind="check", message="")
    test = TestResult(id=TEST, outcome="failed" if failure else "passed", checks=[check], failure=failure)
    return Results(complete=True, run=Run(target="cpu", mode="strict", commit=commit), history=[*history], tests=[test])


def finding(value, limit, history):
    base = Results(complete=True, run=Run(target="cpu", mode="strict"), history=[*history], tests=[])
    (found,) = judge([results(value, limit)], Tolerances(), base=[base], alone=True).findings
    return found


def share_edited(rng, trials, draw, drop=0.0, shape=lambda index: 0.0, length=50):
    """`shape` moves the history's values, and `drop` the new one, in standard deviations."""
    edited = done = 0
    while done < trials:
        values = [draw(rng, MEAN + shape(index) * STD) for index in range(length)]
        limit = round(statistics.fmean(values) - 2 * statistics.stdev(values), 4)
        # Each history gets its misses in proportion to how often its limit is missed.
        misses = [value for _ in range(1 if drop > 3 else 20) if (value := draw(rng, MEAN - drop * STD)) < limit]
        past = [PastValue(None, value) for value in values]
        history = [ScoreHistory(test=TEST, name="accuracy", limits=Limits(limit, None), values=past)]
        edited += sum(finding(value, limit, history).edit is not None for value in misses)
        done += len(misses)
    return edited / done


def slide_excused(rng, per_commit):
    """Takes every edit along a slide of six standard deviations. Returns how far the mean had slid at the last."""
    limit, history, excused = round(MEAN - 2 * STD, 4), [], 0.0
    for commit in range(50 + round(6 / per_commit)):
        slid = max(commit - 50, 0) * per_commit
        value = normal(rng, MEAN - slid * STD)
        if value < limit and (edit := finding(value, limit, history).edit):
            limit, excused = float(edit.new), slid
        history = listed(history_after([results(value, limit, history, str(commit))]))
    return excused


def normal(rng, mean):
    return rng.gauss(mean, STD)


def binomial(rng, mean):
    return sum(rng.random() < mean for _ in range(QUESTIONS)) / QUESTIONS


def main(trials=20_000, seed=0):
    rng, few = random.Random(seed), trials // 10
    noise, six = share_edited(rng, trials, normal), share_edited(rng, trials, normal, 6)
    rows = {
        "Misses by noise": noise,
        "Drops of six": six,
        "Drops of four": share_edited(rng, few, normal, 4),
        "Drops of two": share_edited(rng, few, normal, 2),
        f"Misses by noise, {QUESTIONS} questions": share_edited(rng, few, binomial),
        f"Drops of six, {QUESTIONS} questions": share_edited(rng, few, binomial, 6),
        "Misses by noise, 20 values": share_edited(rng, few, normal, length=20),
        "Drops of six, 20 values": share_edited(rng, few, normal, 6, length=20),
        "A step of three, 10 runs ago": share_edited(rng, few, normal, 3, lambda index: -3 * (index >= 40)),
        "Drops of six, in 3 runs of 10 too": share_edited(rng, few, normal, 6, lambda i: -6 * (i % 10 in (1, 4, 8))),
        "Drops of six, after 5 broken runs": share_edited(rng, few, normal, 6, lambda i: -6 * (i % 10 == 4)),
    }
    for name, share in rows.items():
        print(f"{name:<40}{share:7.2%} get an edit")
    for per_commit in (0.1, 0.02, 0.005):
        furthest = max(slide_excused(rng, per_commit) for _ in range(20))
        print(f"Sliding {per_commit:g} a commit, the last edit in 20 slides came at {furthest:.1f}")
    return int(noise < 0.95 or six > 0.01)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
