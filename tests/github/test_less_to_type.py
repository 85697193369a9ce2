"""Approval in bulk, the help command, commands that got lost, and the command that repeats a finding."""

import json
import shlex

import pytest

from support import builders as b
from support.conversation import on_a100
from support.fake_github.hub import UPSTREAM
from support.project import Project
from tolbot.github.pulls.commands import USAGE
from tolbot.judge.pipeline import judge
from tolbot.model.collection import SuiteCollection


def suite(target):
    causes = {"t.py::conv[1]": "rounding", "t.py::conv[2]": "logic", "t.py::conv3d": "rounding", "u.py::mm": "rounding"}
    tests = (b.case(b.failing(cause), id=test) for test, cause in causes.items())
    return b.results(*tests, target=target, machine=b.machine(chip=target))


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("target:h100", 3),
        ("test:t.py::conv", 2),
        ("test:*conv* target:h*", 2),
        ("test:u.py, test:*3d", 4),
        ("cause:logic", 2),
        ("`cause:logic` cause:rounding target:a100", 4),
    ],
)
def test_filters_name_many_findings_and_a_bug_only_by_its_cause(bare, words, count):
    bare.install(settings="")
    pull = bare.open(suite("a100"), suite("h100"))
    assert f": {count} findings. {8 - count} other" in bare.approve(pull, words, "reason: one for all")


def test_filters_need_a_reason_a_match_and_a_known_cause(bot):
    pull = bot.open(on_a100(b.check(0.0324, atol=0.5, diagnosis=b.diagnosis("logic"))))
    assert "say why" in bot.approve(pull, "cause:logic")
    assert "meets those filters" in bot.approve(pull, "cause:loosened reason: it hides a bug")
    assert "The causes are" in bot.approve(pull, "cause:bug reason: none such")
    assert "1 finding. 1 other finding still blocks" in bot.approve(pull, "test:* reason: only the drift")
    bot.approve(pull, "cause:logic reason: tracked")
    assert bot.status(pull) == "success"


def test_a_new_machine_excuses_no_bug(bare):
    bare.install(on_a100(b.check(), b.check(name="other")))
    pull = bare.open(on_a100(b.failing(), b.failing("logic", name="other"), machine=b.machine(torch="2.14.0")))
    assert "2 findings. 1 other finding still blocks" in bare.approve(pull, "machine reason: torch 2.14")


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


@pytest.mark.parametrize("test", ["t.py::t[a b;$(id)'\"]", "-p.py::t", "@t.py::t"])
def test_a_test_id_stays_one_path_in_the_command(test):
    run = b.results(b.case(b.failing(), id=test), seed=3, args=["tests", "--dtype=half", "-x"])
    (finding,) = judge([run], b.tolerances()).findings
    *options, path, dtype, flag = shlex.split(finding.reproduce)
    assert " ".join(options) == "tolbot run --out rerun.json --device cuda --mode tf32 --seed 3 --"
    assert (path.removeprefix("./"), path[0] in "-@", dtype, flag) == (test, False, "--dtype=half", "-x")


@pytest.mark.parametrize(
    ("args", "filters", "kept"),
    [
        ("--ragged a.py --dtype half b.py::t", "a.py b.py::t", "--ragged --dtype half"),
        ("tests -p plug -k 'a or $(b)' --cov", "tests '-k=a or $(b)'", "-p plug -k 'a or $(b)' --cov"),
        ("-x tests --data tests", "tests", "-x --data tests"),
        ("--data tests --ragged tests", "tests", "--data tests --ragged"),
        ("--lf --sw-skip --stepwise tests --swap", "tests --lf --sw", "--swap"),
        ("tests --sizes 64 100", "tests", "--sizes 64 100"),
        ("tests tests --data tests", "tests tests", "--data tests"),
        ("tests --dtype half more", None, "--dtype half"),
    ],
)
def test_the_command_keeps_the_suites_options(args, filters, kept):
    run = b.results(b.case(b.failing()), args=shlex.split(args))
    if filters:
        run.collection = SuiteCollection(collected=1, selected=1, ids="", code="", filters=shlex.split(filters))
    (finding,) = (finding for finding in judge([run], b.tolerances()).findings if finding.test)
    assert finding.reproduce.partition(" -- ")[2] == f"{shlex.quote(b.TEST)} {kept}"


def test_the_command_repeats_the_failure(tmp_path):
    """With real torch."""
    source = (
        "import pytest, torch\n\n\n@pytest.mark.parametrize('name', ['a b', '$(c)'])\ndef test_it(name):\n"
        "    torch.testing.assert_close(torch.randn(9), torch.zeros(9))\n"
    )
    conftest = """
        import pytest, torch
        def pytest_addoption(parser): parser.addoption("--wide", action="store_true")
        @pytest.fixture(autouse=True)
        def wide(request): torch.set_default_dtype(torch.float64 if request.config.option.wide else torch.float32)
    """
    project = Project(tmp_path, {"test_it.py": source, "conftest.py": conftest})
    done = project.tolbot("run", "--seed", "5", "--no-diagnose", "--format", "json", "--", "--wide", "test_it.py")
    first = json.loads(done.stdout)["findings"][0]
    _, run, *words = shlex.split(first["reproduce"])
    (again,) = json.loads(project.tolbot(run, "--no-diagnose", "--format", "json", *words).stdout)["findings"]
    assert (again["id"], again["max_abs"]) == (first["id"], first["max_abs"])
