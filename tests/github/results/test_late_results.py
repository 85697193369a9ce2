"""Results that arrive in parts, late or never, and results that expire."""

from datetime import timedelta

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend
from support.fake_github import shapes

BUG = on_a100(b.failing("logic"))


def test_part_of_a_run_can_fail_but_can_neither_pass_nor_be_approved(bare, hub):
    bare.install(on_a100(b.check(0.004)), on_ascend(), settings=SETTINGS + ASCEND)
    good, bad = bare.open(), bare.open()
    bare.leave_open(hub.run_of(good), "ascend-910b", on_a100())
    bare.leave_open(hub.run_of(bad), "ascend-910b", on_a100(b.failing(error=0.008)))
    bare.sweep()
    assert (bare.status(good), bare.description(good)) == ("pending", "Waiting for ascend-910b")
    assert (bare.status(bad), bare.description(bad)) == ("failure", "1 tolerance change to review (so far)")
    assert "are not in" in bare.say(bad, "maintainer", "/approve-tolerances 0123456789ab")
    hub.requests.clear()
    bare.sweep()
    assert not [line for line in hub.requests if line.endswith("/zip")]
    bare.measure(good, on_ascend())
    assert bare.status(good) == "success"


@pytest.mark.parametrize(
    ("job", "conclusion", "words"),
    [
        ("measure (a100-tf32, 1/1)", "failure", "Its job failed"),
        ("measure (a100-tf32, 1/1)", "cancelled", "No runner has taken its job"),
        ("measure", "skipped", "Its job was skipped"),
        ("plan", "failure", "A job that it needs failed"),
    ],
)
def test_a_missing_result_says_what_became_of_its_job(bot, hub, job, conclusion, words):
    pull = bot.open()
    hub.set_job(hub.run_of(pull), job, "completed", conclusion)
    bot.measure(pull)
    assert (bot.status(pull), words in bot.comment(pull)) == ("failure", True)


def test_a_push_marks_the_comment_as_outdated_until_its_results_come(bot, hub):
    pull = bot.open(BUG)
    bot.push(pull)
    for _ in range(2):
        bot.reporter(shapes.run_event(hub.run_of(pull)) | {"action": "requested"})
    assert bot.comment(pull).count("an earlier report") == 1
    bot.measure(pull, BUG)
    assert "an earlier report" not in bot.comment(pull)


def test_a_sweep_stops_at_its_budget_and_the_next_goes_on(bot, hub, monkeypatch):
    monkeypatch.setattr("tolbot.github.sweep.BUDGET", 25)
    pulls = [bot.open(), bot.open()]
    for pull in pulls:
        bot.finish(hub.run_of(pull), BUG)
    assert "The next sweep goes on" in bot.sweep().stdout
    assert {bot.status(pull) for pull in pulls} == {"failure", None}
    bot.sweep()
    assert {bot.status(pull) for pull in pulls} == {"failure"}


def test_a_group_stops_waiting_for_a_base_that_no_runner_takes(bot, hub):
    hub.clock -= timedelta(hours=5)
    hub.push({"late.py": ""})
    group = bot.finish(hub.enqueue(bot.open()), BUG)
    bot.report(group)
    assert bot.status_of(group.sha) == "failure"


def test_an_expired_pass_still_falls_with_its_approval(bot, hub):
    pull = bot.open(BUG)
    command = hub.say(pull, "maintainer", f"/approve-tolerances {bot.digest(pull)} cause:logic reason: known")
    bot.answer(command)
    hub.run_of(pull).artifacts[0]["expired"] = True
    bot.reporter({}, "--pr", pull.number)
    assert bot.status(pull) == "success"
    del hub.comments[command["id"]]
    bot.sweep()
    assert bot.status(pull) == "failure"
    assert "An approval has lapsed" in bot.comment(pull)
    assert "They have expired. Push a commit" in bot.comment(pull)
