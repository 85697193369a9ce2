"""/retest-accuracy."""

from types import SimpleNamespace

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend
from support.fake_github.hub import ACTIONS_BOT, FORK
from tolbot.github.results import progress

BUG = on_a100(b.failing("logic"))


def queued(run):
    return [name for name, job in run.jobs.items() if job["status"] == "queued"]


@pytest.mark.parametrize(
    ("again", "words", "state"),
    [(BUG, "the outcome is the same", "failure"), (on_a100(), "the outcome changed", "success")],
    ids=["same", "changed"],
)
def test_with_the_default_token_a_dispatched_reporter_waits(bot, hub, monkeypatch, again, words, state):
    pull = bot.open(BUG)
    run = hub.run_of(pull)
    assert "Retesting every target" in bot.say(pull, "colleague", "/retest-accuracy")
    assert [content for _, content in hub.reactions] == ["eyes"]
    assert (run.attempt, run.rerun_by, bot.status(pull)) == (2, ACTIONS_BOT, "pending")

    (inputs,) = hub.dispatches
    clock = SimpleNamespace(sleep=lambda seconds: bot.finish(run, again))
    monkeypatch.setattr(progress, "time", clock)
    bot.reporter({"inputs": inputs}, "--pr", inputs["pr"], "--wait-for-attempt", inputs["attempt"])
    assert words in bot.comment(pull)
    assert bot.status(pull) == state


def test_with_an_app_the_run_itself_brings_the_report(bot, hub, with_app):
    pull = bot.open(on_a100())
    bot.say(pull, "maintainer", "/retest-accuracy")
    assert (hub.run_of(pull).rerun_by, hub.dispatches) == ("tolbot-app[bot]", [])
    bot.measure(pull, on_a100())
    assert "the outcome is the same" in bot.comment(pull)


def test_the_sweep_reports_a_retest_that_ended_without_an_event(bot, hub):
    pull = bot.open(BUG)
    bot.say(pull, "maintainer", "/retest-accuracy")
    bot.finish(hub.run_of(pull), on_a100())
    bot.sweep()
    assert "Before: 1 failure that isn't rounding. Now: passed." in bot.comment(pull)


def test_one_target_is_repeated_and_the_others_results_are_kept(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open(BUG, on_ascend())
    assert "It has `a100-tf32`, `ascend-910b`" in bare.say(pull, "colleague", "/retest-accuracy h100")
    assert "Retesting `a100-tf32`" in bare.say(pull, "colleague", "/retest-accuracy a100-tf32")
    assert queued(hub.run_of(pull)) == ["measure (a100-tf32, 1/1)"]
    bare.measure(pull, on_a100())
    assert bare.status(pull) == "success"


def test_a_target_with_shards_repeats_the_whole_run(bot, hub):
    pull = bot.open(on_a100(shard=(1, 2)), b.results(shard=(2, 2)))
    assert "can't re-run only the shards" in bot.say(pull, "colleague", "/retest-accuracy a100-tf32")
    assert len(queued(hub.run_of(pull))) == 2


def test_an_earlier_pass_does_not_hide_a_retest_that_crashed(bot, hub):
    pull = bot.open(on_a100())
    bot.say(pull, "colleague", "/retest-accuracy")
    hub.set_job(hub.run_of(pull), "measure (a100-tf32, 1/1)", "completed", "failure")
    bot.measure(pull)
    assert "1 missing result" in bot.comment(pull)


def test_an_author_is_capped_a_maintainer_is_not_and_a_stranger_may_not(bare, hub):
    bare.install(settings="[tool.tolbot]\nretest-limit = 1\n" + SETTINGS)
    pull = bare.open(BUG, author="outsider", repo=FORK, files={"pyproject.toml": "[tool.tolbot]\nretest-limit = 9\n"})
    assert "Only the author" in bare.say(pull, "stranger", "/retest-accuracy")
    assert "Retesting" in bare.say(pull, "outsider", "/retest-accuracy")
    assert "hasn't finished" in bare.say(pull, "maintainer", "/retest-accuracy")
    bare.measure(pull, BUG)
    assert "re-run 1 time, the limit" in bare.say(pull, "outsider", "/retest-accuracy")
    assert "Retesting" in bare.say(pull, "maintainer", "/retest-accuracy")
    assert hub.run_of(pull).attempt == 3


@pytest.mark.parametrize("login", ["outsider", "admin"])
@pytest.mark.parametrize("conclusion", ["action_required", "failure"], ids=["waiting", "approval lapsed"])
def test_fork_code_that_was_never_approved_is_never_started(bot, hub, login, conclusion):
    pull = bot.open(author="outsider", repo=FORK, held=True)
    hub.finish(hub.run_of(pull), conclusion)
    assert "Approve workflows to run" in bot.say(pull, login, "/retest-accuracy")
    assert hub.run_of(pull).attempt == 1


def test_a_502_after_the_rerun_started_is_a_success(bot, hub):
    pull = bot.open(BUG)
    hub.fail("POST .*/rerun", 502, after=True)
    assert "Retesting" in bot.say(pull, "colleague", "/retest-accuracy")
    assert hub.run_of(pull).attempt == 2


def test_githubs_reason_for_refusing_is_passed_on(bot, hub):
    pull = bot.open(BUG)
    hub.fail("POST .*/rerun", 403, message="Unable to retry this workflow run because it was created over a month ago")
    assert "over a month ago" in bot.say(pull, "colleague", "/retest-accuracy")
    assert bot.status(pull) == "failure"


def test_a_closed_pull_request_is_not_retested(bot, hub):
    pull = bot.open(BUG)
    pull.state = "closed"
    assert "is closed" in bot.say(pull, "maintainer", "/retest-accuracy")
    assert hub.run_of(pull).attempt == 1
