"""`tolbot github report RESULTS`, as any CI can call it."""

import pytest

from support import builders as b
from support.conversation import on_a100, permissions
from support.fake_github import shapes
from support.project import Project
from tolbot.model.results_file import save_results

RIGHTS = {"contents": "read", "pull-requests": "write", "statuses": "write"}


@pytest.fixture
def pull(bare):
    bare.hub.push({"README.md": ""})
    return bare.open()


@pytest.fixture
def saved(tmp_path):
    def save(*checks, name="results.json", **run):
        save_results(tmp_path / name, on_a100(*checks, **run))
        return tmp_path / name

    return save


def test_it_posts_then_edits_one_comment(bare, hub, pull, saved, tmp_path):
    environment = {name: value for name, value in bare.environment({}, RIGHTS).items() if value}
    failing = saved(b.failing(), commit=hub.head(pull))
    done = Project(tmp_path).tolbot("github", "report", failing, "--pr", pull.number, env=environment)
    assert (done.returncode, done.stdout) == (1, "#1: 1 tolerance change to review.\n")
    assert "`tolbot apply RESULTS`" in bare.comment(pull)
    assert "/approve" not in bare.comment(pull)

    bare.env["GITHUB_RUN_ID"] = None
    event = {"pull_request": {"number": pull.number}}
    bare.succeed(["report", saved(commit=hub.run_of(pull).sha)], event, RIGHTS)
    assert "passed" in bare.comment(pull)
    assert bare.status(pull) == "success"


def test_it_takes_base_results(bare, pull, saved):
    arguments = ["report", saved(b.check(atol=0.05)), "--base", saved(name="base.json"), "--pr", pull.number]
    assert bare.tolbot(arguments, {}, RIGHTS).exit_code == 1
    assert "loosened" in bare.comment(pull)


def test_results_of_an_earlier_commit_are_not_reported(bare, hub, pull, saved):
    old = saved(commit=hub.head(pull))
    bare.push(pull)
    assert "not its head" in bare.succeed(["report", old, "--pr", pull.number], {}, RIGHTS).output
    assert hub.statuses == []


@pytest.mark.parametrize("login", ["maintainer", "tolbot-app[bot]"])
def test_a_persons_or_an_apps_token_finds_its_own_comment(bare, hub, pull, saved, login):
    hub.push({"pyproject.toml": f'[tool.tolbot]\nbot-login = "{login}"\n' if "[bot]" in login else ""})
    bare.env["GITHUB_TOKEN"] = hub.token(RIGHTS, login)
    for check in (b.failing(), b.failing("logic")):
        bare.tolbot(["report", saved(check), "--pr", pull.number], {}, RIGHTS)
    ((author, body),) = [(comment["login"], comment["body"]) for comment in hub.comments.values()]
    assert (author, "isn't rounding" in body) == (login, True)


def test_an_app_without_its_setting_is_told(bare, hub, pull, saved):
    bare.env["GITHUB_TOKEN"] = hub.token(RIGHTS, "tolbot-app[bot]")
    done = bare.tolbot(["report", saved(b.failing()), "--pr", pull.number], {}, RIGHTS)
    assert 'bot-login = "tolbot-app[bot]"' in done.stderr


@pytest.mark.parametrize(
    ("env", "arguments", "words"),
    [
        ({"GITHUB_TOKEN": None}, ["--pr", 1], "GITHUB_TOKEN: is not set"),
        ({"GITHUB_TOKEN": "wrong"}, ["--pr", 1], "401: Bad credentials. Check GITHUB_TOKEN"),
        ({"GITHUB_REPOSITORY": "models"}, ["--pr", 1], "is not OWNER/NAME"),
        ({"GITHUB_API_URL": "127.0.0.1"}, ["--pr", 1], "is not an http or https address"),
        ({}, ["--pr", 9], "pulls/9: 404"),
        ({}, [], "Give --pr N"),
        ({"GITHUB_EVENT_PATH": __file__}, [], "is not a GitHub event"),
    ],
)
def test_bad_input_is_named(bare, pull, saved, env, arguments, words):
    bare.env |= env
    error = bare.tolbot(["report", saved(), *arguments], {}, RIGHTS).exception
    assert (error.exit_code, words in str(error)) == (2, True), error


def test_a_server_that_keeps_failing_is_given_up_on(bare, hub, pull, saved, pauses):
    hub.fail("GET .*/pulls/1", 503, times=4)
    assert "503" in str(bare.tolbot(["report", saved(), "--pr", 1], {}, RIGHTS).exception)
    assert pauses == [0.5, 1, 2]


def test_a_bad_app_key_is_named_and_not_printed(bot):
    comment = bot.hub.say(bot.open(on_a100()), "admin", "/retest-accuracy")
    bot.env |= {"TOLBOT_APP_ID": "1", "TOLBOT_APP_PRIVATE_KEY": "hunter2"}
    error = bot.tolbot(["command"], shapes.comment_event(comment), permissions("accuracy-command", "command")).exception
    assert str(error).startswith("TOLBOT_APP_PRIVATE_KEY: is not a private key")
    assert "hunter2" not in str(error)
    assert "could not be finished" in list(bot.hub.comments.values())[-1]["body"]
    del bot.env["TOLBOT_APP_ID"]
    assert "Retesting" in bot.answer(comment)
