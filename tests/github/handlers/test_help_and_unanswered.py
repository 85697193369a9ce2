"""The help command, and commands that were not carried out."""

from support import builders as b
from support.conversation import on_a100
from support.fake_github.hub import UPSTREAM
from tolbot.github.pulls.commands import USAGE


def test_anyone_can_ask_for_help(bot):
    reply = bot.say(bot.open(), "stranger", "/help-accuracy")
    assert [command for command in USAGE if f"`{command}" not in reply] == []


def test_a_command_in_backticks_is_not_obeyed(bot):
    pull = bot.open(on_a100(b.failing()))
    assert "without them" in bot.say(pull, "admin", f"`/approve-tolerances {bot.digest(pull)} test:* reason: x`")
    assert bot.entries(pull) == []
    assert bot.say(pull, "admin", "`/retest-accuracy` never helps here") is None


def test_a_lost_command_is_asked_for_once_and_not_while_its_job_may_be_running(bot, hub):
    said = hub.say(bot.open(on_a100()), "maintainer", "/retest-accuracy")
    job = hub.add_run("issue_comment", UPSTREAM, "main", hub.tip(), hub.tip())
    job.path = ".github/workflows/accuracy-command.yml"
    bot.sweep()
    assert bot.replies_to(said) == []
    hub.finish(job, "failure")
    bot.sweep()
    bot.sweep()
    assert ["post it again" in reply["body"] for reply in bot.replies_to(said)] == [True]
