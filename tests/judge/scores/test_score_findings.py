"""Scores, judged by the history that the default branch's results carry."""

import math
import random
from statistics import NormalDist

import pytest
from msgspec.structs import replace

from support.builders import TEST, case, check, results, score, tolerances
from tolbot.judge.pipeline import judge
from tolbot.judge.scores.history import history_after, listed
from tolbot.model.results import Failure
from tolbot.model.results_file import dump_results, parse_results
from tolbot.report.html import render_html
from tolbot.report.markdown import render_markdown

MEAN, STD = 0.95, 0.01


def steady(count=50, mean=MEAN, seed=0):
    """The normal distribution's quantiles, shuffled."""
    values = [NormalDist(mean, STD).inv_cdf((index + 0.5) / count) for index in range(count)]
    random.Random(seed).shuffle(values)
    return values


def run_after(before, *tests, **fields):
    run = results(*tests, **fields)
    run.history = listed(history_after([before])) if before else []
    return run


def branch(values, tests=lambda value: [case(score(value))]):
    """The last results of a branch that measured these values. The nth commit is `00000n0...`."""
    run = None
    for number, value in enumerate(values):
        run = run_after(run, *tests(value), commit=f"{number:07d}".ljust(40, "0"))
    return run


def report(base, *tests):
    return judge([results(*tests)], tolerances(), base=[base] if base else None)


def only(base, scored):
    (finding,) = report(base, case(scored)).findings
    return finding


STEADY = branch([*steady(49), MEAN])


def test_noise_gets_an_edit_with_its_cost():
    finding = only(STEADY, score(0.925))
    assert (finding.cause, finding.blocking, finding.suggestion, finding.candidate) == ("noise", True, None, None)
    assert (finding.edit.line, finding.edit.old, finding.edit.new) == (12, "0.93", "0.916")
    before, after = finding.score.false_alarms
    assert before == pytest.approx(0.026, abs=0.003) and after == pytest.approx(0.0007, abs=0.0002)
    assert finding.score.smallest_drop == pytest.approx(0.034 + 1.645 * STD, abs=0.001)


def test_an_upper_limit_moves_up():
    base = branch([*steady(49), MEAN], lambda value: [case(score(value, 0.97, side="at-most"))])
    assert only(base, score(0.975, 0.97, side="at-most")).edit.new == "0.984"


def test_a_score_that_meets_an_unchanged_or_stricter_limit_is_no_finding():
    assert not report(branch([*steady(49), 0.99]), case(score(0.931))).findings
    assert not report(STEADY, case(score(0.95, 0.94))).findings


@pytest.mark.parametrize(
    ("history", "value", "reason"),
    [
        (steady(18), 0.925, "short-history"),
        (steady(49), 0.91, "score-drop"),
        ([0.95] * 49, 0.929, "score-drop"),
        (steady(49, 0.925), 0.925, "mean-misses"),
        (steady(35) + steady(14, 0.925), 0.925, "score-step"),
        (steady(20) + steady(14, 0.915) + steady(15), 0.915, "score-step"),
        ([value + 0.015 - index * 0.0006 for index, value in enumerate(steady(49))], 0.925, "score-slide"),
        # Runs in which the server was broken don't widen the noise.
        ([0.0 if index % 10 == 4 else value for index, value in enumerate(steady(49))], 0.89, "score-drop"),
        ([value - 0.15 * (index % 10 in (1, 4, 8)) for index, value in enumerate(steady(49))], 0.8, "two-levels"),
        (steady(49), math.nan, "nonfinite"),
    ],
)
def test_anything_else_gets_no_edit(history, value, reason):
    finding = only(branch([*history, 0.9301 if len(set(history)) > 1 else history[0]]), score(value))
    assert (finding.reasons, finding.edit, finding.candidate, finding.blocking) == ([reason], None, None, True)


def test_twenty_values_are_enough():
    assert only(branch([*steady(19), MEAN]), score(0.925)).cause == "noise"


@pytest.mark.parametrize("since", [1, 2, 10, 30])
def test_a_step_names_its_first_commit(since):
    finding = only(branch(steady(50 - since) + steady(since, 0.88)), score(0.88))
    assert (finding.cause, finding.on_base) == ("drift", True)
    assert f"first at commit {50 - since:07d}" in finding.message


def test_a_slide_too_slow_for_fifty_values_is_still_refused():
    values = [value - index * STD / 200 for index, value in enumerate(steady(50) * 10)]
    base = branch(values, lambda value: [case(score(value, 0.905))])
    assert only(base, score(0.9, 0.905)).reasons == ["score-slide"]
    base.history[0].extreme_means = None
    assert only(base, score(0.9, 0.905)).cause == "noise"


def test_a_miss_much_worse_than_the_bases_blocks():
    base = branch([*steady(49), 0.925])
    assert [only(base, score(value)).blocking for value in (0.92, 0.91, 0.85)] == [False, True, True]


def test_the_pull_requests_own_history_counts_for_nothing():
    forged = run_after(STEADY, case(score(0.925)))
    for base in (None, [branch([MEAN])]):
        assert [f.reasons for f in judge([forged], tolerances(), base=base).findings] == [["short-history"]]


def test_another_targets_history_counts_for_nothing():
    (finding,) = judge([results(case(score(0.925)), target="b")], tolerances(), base=[STEADY], alone=True).findings
    assert finding.reasons == ["short-history"]


@pytest.mark.parametrize(
    ("value", "limit", "because"),
    [
        (0.95, 0.916, "noise"),
        (0.92, 0.916, "noise"),
        (0.89, 0.88, "drift"),
        (0.925, 0.8, "unverified"),
        (0.95, 0.8, None),
    ],
)
def test_a_lower_limit_is_a_loosening_that_the_history_explains_or_not(value, limit, because):
    finding = only(STEADY, score(value, limit))
    assert (finding.cause, finding.because, finding.blocking) == ("loosened", because, True)
    assert (finding.score.previous.low, finding.score.limits.low, len(finding.score.history)) == (0.93, limit, 50)


def test_a_new_name_hides_no_loosening():
    assert only(STEADY, score(0.925, 0.916, name="top1")).because == "unverified"
    findings = report(STEADY, case(score(0.89, 0.88), id=f"{TEST}_again")).findings
    assert [finding.because for finding in findings if finding.cause == "loosened"] == ["drift"]


def test_no_edit_of_a_number_that_a_real_drop_shares():
    def both(first, second):
        return [case(score(first)), case(score(second), id=f"{TEST}_other")]

    base = branch([*steady(49), MEAN], lambda value: both(value, value))
    assert [finding.edit.new for finding in report(base, *both(0.925, 0.92)).findings] == ["0.916"] * 2
    drop, noise = report(base, *both(0.925, 0.91)).findings
    assert (drop.cause, noise.edit, noise.reasons) == ("drift", None, ["noise", "shared-bound"])


def test_no_edit_of_a_number_that_also_limits_a_score_which_was_not_reached():
    base = branch([*steady(49), MEAN], lambda value: [case(score(value), score(0.99, name="recall"))])
    (finding,) = report(base, case(score(0.925), failure=Failure(kind="check", message=""))).findings
    assert (finding.edit, finding.reasons) == (None, ["noise", "shared-bound"])


def loop(**values):
    """A check that goes on past a miss, with one limit for all tasks."""
    checks = [score(value, label=task) for task, value in values.items()]
    scores = [check.scores[0] for check in checks]
    return [case(replace(checks[0], scores=scores, calls=len(scores), passed=all(c.passed for c in checks)))]


def test_each_score_of_a_loop_has_its_own_history_in_any_order():
    base = branch([*steady(49), 0.925], lambda value: loop(mmlu=value, gsm8k=0.99 + (value - MEAN) / 10))
    drop, noise = report(base, *loop(new=0.94, gsm8k=0.929, mmlu=0.92)).findings
    assert (drop.reasons, drop.blocking, "for gsm8k" in drop.message) == (["score-drop"], True, True)
    assert (noise.cause, noise.on_base, noise.edit) == ("noise", True, None)
    (lost,) = report(base, *loop(gsm8k=0.99)).findings
    assert (lost.reasons, "for mmlu" in lost.message) == (["dropped"], True)


def test_a_new_score_above_an_old_one_of_that_name_is_no_loosening():
    assert not report(STEADY, case(score(0.6, 0.55, line=9), replace(score(0.95), name="bound(accuracy) #2"))).findings


def test_a_limit_is_compared_with_its_last_where_the_base_stopped_short_of_it():
    stopped = case(failure=Failure(kind="exception", message="ConnectionError"))
    assert only(run_after(STEADY, stopped), score(0.6, 0.5)).because == "drift"


def test_a_score_does_not_stand_in_for_another_check():
    (finding,) = report(results(case(check())), case(score(0.95))).findings
    assert finding.reasons == ["dropped"]


def test_a_miss_that_an_earlier_release_recorded_as_an_error_is_the_bases():
    base = results(case(failure=Failure(kind="exception", message="assert 0.925 >= 0.93")))
    assert only(base, score(0.925)).on_base


def test_a_nearly_deterministic_score_has_noise_of_one_answer():
    base = branch([0.95 + 0.005 * {3: -1, 7: 1}.get(index % 10, 0) for index in range(50)])
    assert only(base, score(0.945, 0.95)).cause == "noise"


def test_history_keeps_fifty_values_through_runs_that_measured_nothing():
    run = run_after(branch(values := steady(60)), complete=False, problem="The run was interrupted.")
    run = run_after(run, case(score(math.nan)))
    (history,) = listed(history_after([parse_results(dump_results(run), "results.json")]))
    assert [(past.commit[:7], past.value) for past in history.values] == [
        (f"{i:07d}", values[i]) for i in range(10, 60)
    ]
    for _ in range(52):
        run = run_after(run)
    assert run.history == []


def test_the_comment_and_the_page_show_the_history():
    judged = report(STEADY, case(score(0.925)))
    comment, page = render_markdown(judged), render_html(judged)
    for text in ("0.95 ± 0.0099 in 50 runs", "lower limit 0.93 →", "2.5% of runs before", "95% of runs: 0.05"):
        assert text in comment.replace("\\", "") and text in page
    assert page.count('<rect class="bar') == 51


def test_seeded_simulation():
    """`benchmarks/scores.py` measures these shares closely. Here they may be off by their sampling error."""
    rng, edits = random.Random(0), {0: [], 6: []}
    for _ in range(150):
        base = branch([MEAN])
        base.history = branch([MEAN, MEAN]).history
        values = base.history[0].values
        values[:] = [type(values[0])(None, rng.gauss(MEAN, STD)) for _ in range(49)]
        miss = NormalDist(MEAN, STD).inv_cdf(rng.uniform(0, NormalDist().cdf(-2)))
        edits[0].append(only(base, score(miss)).edit is not None)
        edits[6].append(only(base, score(rng.gauss(MEAN - 6 * STD, STD))).edit is not None)
    assert sum(edits[0]) >= 0.9 * 150 and sum(edits[6]) <= 0.03 * 150
