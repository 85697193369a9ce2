"""The workflows and the approvals that each release wrote: never renew them. They work, and can be updated."""

import json
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import msgspec
import pytest
import yaml
from typer.testing import CliRunner

from support import builders as b
from support.conversation import SETTINGS, on_a100, tolerances_file
from support.fake_github import shapes
from support.fake_github.hub import ACTIONS_BOT
from support.fake_github.store import git
from tolbot.cli.app import app
from tolbot.github.api.names import ProjectNames
from tolbot.github.init.source import Source
from tolbot.github.init.workflows import Choices, render
from tolbot.github.pulls.thread import ReplyRecord
from tolbot.model.results import Results

DAA9D40 = Path(__file__).parents[2] / "compatibility" / "daa9d40"
FOLDERS = {"ee27e15": Path(__file__).parents[1] / "released", "daa9d40": DAA9D40 / "workflows"}
APPROVALS = json.loads((DAA9D40 / "approvals.json").read_text())
NEWER = "2" * 40
CHOICES = Choices(Source("acme/tolbot", NEWER), "main", "pip install -e '.[test]'", ["tests", "-k", "not slow"])
UPDATED = render(CHOICES)


def only(release):
    return pytest.mark.parametrize("release", [release], indirect=True)


@pytest.fixture(params=FOLDERS)
def release(request):
    return request.param


@pytest.fixture
def released(release):
    return {f".github/workflows/{path.name}": path.read_text() for path in FOLDERS[release].iterdir()}


def job(files, workflow, name):
    """In ee27e15 the sweep was a trigger of the report's workflow."""
    path = f".github/workflows/{workflow}.yml"
    return yaml.safe_load(files.get(path) or files[path.replace("sweep", "report")])["jobs"][name]


def commands_in(job):
    scripts = "\n".join(step.get("run", "") for step in job["steps"])
    return re.findall(r"tolbot github ((?:plan|base|nightly).*)", scripts)


@pytest.fixture
def old(bare, hub, released):
    bare.rights = lambda workflow, name: job(released, workflow, name)["permissions"]
    bare.finish(hub.push({**released, "pyproject.toml": SETTINGS, **tolerances_file()}), on_a100(b.check(0.004)))
    return bare


def test_their_steps_and_rights_take_a_pull_request_to_green(old, hub, release, released, tmp_path, monkeypatch):
    pull = old.open()
    monkeypatch.chdir(hub.store.checkout(hub.run_of(pull).sha, tmp_path / "checkout"))
    old.env |= {"GITHUB_SHA": hub.run_of(pull).sha, "GITHUB_OUTPUT": str(tmp_path / "outputs")}
    for name in ("plan", "measure"):
        for command in commands_in(job(released, "accuracy", name)):
            words = shlex.split(Template(command).substitute(TARGET="a100-tf32", RUNNER_TEMP=tmp_path))
            old.succeed(words, {"pull_request": shapes.pull(hub, pull)}, old.rights("accuracy", name))
    matrix = json.loads((tmp_path / "outputs").read_text().partition("jobs=")[2].splitlines()[0])
    assert set(re.findall(r"matrix\.(\w+)", released[".github/workflows/accuracy.yml"])) <= matrix[0].keys()
    base = {"ee27e15": "tolbot-base/*.json", "daa9d40": "tolbot-base/a100-tf32/*.json"}[release]
    assert len(list(tmp_path.glob(base))) == 1

    old.measure(pull, on_a100(b.failing(error=0.008, proposed=0.02)))
    assert "Retesting" in old.say(pull, "colleague", "/retest-accuracy")
    old.finish(hub.run_of(pull), on_a100(b.failing(error=0.008, proposed=0.02)))
    old.sweep()
    assert "Committed 1 entry" in old.approve(pull)
    assert old.status(pull) == "success"


@only("ee27e15")
def test_their_sweep_marks_a_red_main_and_says_how_to_get_the_issue(old, hub):
    run = old.finish(hub.push({"kernel.py": ""}), on_a100(b.failing("logic")))
    assert "tolbot init --update" in old.sweep().stderr
    assert (old.status_of(run.sha), hub.issues) == ("failure", {})


@only("daa9d40")
def test_their_timers_open_the_issue_of_a_red_main_and_start_the_nightly_run(old, hub, released):
    run = old.finish(hub.push({"kernel.py": ""}), on_a100(b.failing("logic")))
    old.sweep()
    assert (old.status_of(run.sha), len(hub.issues)) == ("failure", 1)
    (command,) = commands_in(job(released, "accuracy-sweep", "nightly"))
    old.succeed(command.split(), {"schedule": "17 2 * * *"}, old.rights("accuracy-sweep", "nightly"))
    assert [run.event for run in hub.runs.values()].count("workflow_dispatch") == 1


@only("daa9d40")
@pytest.mark.parametrize("stored", APPROVALS.values(), ids=APPROVALS)
def test_their_approvals_are_honoured(old, hub, stored):
    """Each is a pull request as that release left it: the comments, the bot's commit if any, and the next results."""
    base, head, after = (msgspec.convert(stored[name], Results) for name in ("base", "head", "after"))
    old.finish(hub.push(stored["base_files"]), base)
    pull = old.open(files=stored["files"])
    old.finish(hub.run_of(pull), head)
    parent = hub.head(pull)
    if stored["committed"]:
        tree = hub.store.tree(parent, stored["committed"])
        hub.move(pull.repo, pull.branch, hub.store.commit(tree, [parent], "Set a tolerance"), by=ACTIONS_BOT)
    for comment in stored["comments"]:
        body = comment["body"].replace(stored["commit"], hub.head(pull)).replace(stored["parent"], parent)
        said = hub.comments.pop(hub.say(pull, comment["login"], body)["id"])
        hub.comments[comment["id"]] = said | {"id": comment["id"]}
    # The verdict carries over to the bot's commit. For a number, that grant hashes the parent, which is new here.
    if stored["committed"] and not stored["in_code"]:
        old.report(hub.run_of(pull))
        assert old.status(pull) == "success"

    old.push(pull, after)
    assert old.status(pull) == "success"
    assert [report["id"] for report in old.reports(pull)] == [stored["comments"][0]["id"]]
    del hub.comments[stored["comments"][-1]["id"]]
    old.report(hub.run_of(pull))
    assert old.status(pull) == "failure"


def test_the_records_in_their_replies_open_whole():
    bodies = "".join(comment["body"] for stored in APPROVALS.values() for comment in stored["comments"])
    records = re.findall(r"<!-- tolbot:reply (.*) -->", bodies)
    assert len(records) > len(APPROVALS)
    for record in records:
        assert (
            json.loads(record).items()
            <= json.loads(msgspec.json.encode(msgspec.json.decode(record, type=ReplyRecord))).items()
        )


@only("ee27e15")
def test_a_status_of_that_release_is_judged_again_once(old, hub):
    pull = old.open()
    run = old.finish(hub.run_of(pull), on_a100(b.check(0.004, atol=5.0)))
    passed = {"state": "success", "context": "tolbot/accuracy", "description": "Passed (no base results)"}
    hub.statuses.append((run.head_sha, passed | {"target_url": shapes.run(run)["html_url"]}))
    old.sweep()
    assert old.status(pull) == "failure"
    assert not old.sweep().stdout


@pytest.fixture
def root(release, tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet", "--template=", "--initial-branch=topic")
    shutil.copytree(FOLDERS[release], tmp_path / ".github/workflows")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def update(*arguments, commit=NEWER):
    return CliRunner().invoke(app, ["init", "--update", "--commit", commit, *arguments])


def on_disk(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.glob(".github/workflows/*")}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_keeps_the_choices_and_shows_what_changes(root, release, released, newline):
    for name, text in released.items():
        (root / name).write_text(text, newline=newline)
    output = update().output
    assert on_disk(root) == UPDATED
    assert re.search(rf"^\+.*{NEWER}", output, re.MULTILINE)
    if release == "ee27e15":
        assert "\n+  workflow_dispatch:\n" in output
        assert "\n-  schedule:\n" in output
    assert update().output.count("is up to date") == 4
    assert update(commit="3" * 40).output.count("Updated") == 4


@only("daa9d40")
def test_an_update_keeps_the_choices_of_a_project_in_a_monorepo(root, released):
    (root / "lib").mkdir()
    shutil.copytree(DAA9D40 / "monorepo", root / ".github/workflows", dirs_exist_ok=True)
    update("--project", "lib")
    choices = CHOICES._replace(project=ProjectNames("lib"), pytest_args=["--rootdir=.", *CHOICES.pytest_args])
    assert on_disk(root) == released | render(choices)


@pytest.mark.parametrize("current", [False, True], ids=["released", "today's"])
def test_an_edited_file_is_kept_unless_forced(root, released, current):
    files = UPDATED if current else released
    name = ".github/workflows/accuracy.yml"
    edited = files[name].replace("timeout-minutes: 180", "timeout-minutes: 600")
    (root / name).write_text(edited)
    output = update().output
    assert on_disk(root) == UPDATED | {name: edited}
    assert "-    timeout-minutes: 600" in output
    assert f"Kept {name}, which has been edited" in output
    update("--force")
    assert on_disk(root) == UPDATED


def test_an_edit_that_init_could_not_have_written_does_not_stop_the_other_files(root, released):
    name = ".github/workflows/accuracy.yml"
    edited = released[name].replace("-- tests", "-- ${{ vars.TESTS }}")
    (root / name).write_text(edited)
    update()
    assert on_disk(root) == UPDATED | {name: edited}


def test_an_update_needs_workflows_to_update(root, released):
    (root / "lib").mkdir()
    assert "lib-accuracy.yml: does not exist" in str(update("--project", "lib").exception)
    assert on_disk(root) == released
