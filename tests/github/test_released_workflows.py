"""The workflows that release ee27e15 wrote are in `released/`: never renew them. They work, and can be updated."""

import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest
import yaml
from typer.testing import CliRunner

from support import builders as b
from support.conversation import SETTINGS, on_a100, tolerances_file
from support.fake_github import shapes
from support.fake_github.store import git
from tolbot.cli.app import app
from tolbot.github.source import Source
from tolbot.github.workflows import Choices, render

RELEASED = {
    f".github/workflows/{path.name}": path.read_text() for path in (Path(__file__).parent / "released").iterdir()
}
NEWER = "2" * 40
UPDATED = render(Choices(Source("acme/tolbot", NEWER), "main", "pip install -e '.[test]'", ["tests", "-k", "not slow"]))


def job(workflow, name):
    """The sweep was a trigger of the report's workflow."""
    return yaml.safe_load(RELEASED[f".github/workflows/{workflow.replace('sweep', 'report')}.yml"])["jobs"][name]


@pytest.fixture
def old(bare, hub):
    bare.rights = lambda workflow, name: job(workflow, name)["permissions"]
    bare.finish(hub.push({**RELEASED, "pyproject.toml": SETTINGS, **tolerances_file()}), on_a100(b.check(0.004)))
    return bare


def test_their_steps_and_rights_take_a_pull_request_to_green(old, hub, tmp_path, monkeypatch):
    pull = old.open()
    monkeypatch.chdir(hub.store.checkout(hub.run_of(pull).sha, tmp_path / "checkout"))
    old.env["GITHUB_SHA"] = hub.run_of(pull).sha
    for name in ("plan", "measure"):
        scripts = "\n".join(step.get("run", "") for step in job("accuracy", name)["steps"])
        (command,) = re.findall(r"tolbot github ((?:plan|base).*)", scripts)
        words = shlex.split(Template(command).substitute(TARGET="a100-tf32", RUNNER_TEMP=tmp_path))
        old.succeed(words, {"pull_request": shapes.pull(hub, pull)}, old.rights("accuracy", name))
    assert len(list(tmp_path.glob("tolbot-base/*.json"))) == 1

    old.measure(pull, on_a100(b.failing(error=0.008, proposed=0.02)))
    assert "Retesting" in old.say(pull, "colleague", "/retest-accuracy")
    old.finish(hub.run_of(pull), on_a100(b.failing(error=0.008, proposed=0.02)))
    old.sweep()
    assert "Committed 1 entry" in old.approve(pull)
    assert old.status(pull) == "success"


def test_their_sweep_marks_a_red_main_and_says_how_to_get_the_issue(old, hub):
    run = old.finish(hub.push({"kernel.py": ""}), on_a100(b.failing("logic")))
    assert "tolbot init --update" in old.sweep().stderr
    assert (old.status_of(run.sha), hub.issues) == ("failure", {})


def test_a_status_of_that_release_is_judged_again_once(old, hub):
    pull = old.open()
    run = old.finish(hub.run_of(pull), on_a100(b.check(0.004, atol=5.0)))
    passed = {"state": "success", "context": "tolbot/accuracy", "description": "Passed (no base results)"}
    hub.statuses.append((run.head_sha, passed | {"target_url": shapes.run(run)["html_url"]}))
    old.sweep()
    assert old.status(pull) == "failure"
    assert not old.sweep().stdout


@pytest.fixture
def root(tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet", "--template=", "--initial-branch=topic")
    shutil.copytree(Path(__file__).parent / "released", tmp_path / ".github/workflows")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def update(*arguments, commit=NEWER):
    return CliRunner().invoke(app, ["init", "--update", "--commit", commit, *arguments])


def on_disk(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.glob(".github/workflows/*")}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_keeps_the_choices_and_shows_what_changes(root, newline):
    for name, text in RELEASED.items():
        (root / name).write_text(text, newline=newline)
    output = update().output
    assert on_disk(root) == UPDATED
    assert "\n+  workflow_dispatch:\n" in output
    assert "\n-  schedule:\n" in output
    assert update().output.count("is up to date") == 4
    assert update(commit="3" * 40).output.count("Updated") == 4


@pytest.mark.parametrize("files", [RELEASED, UPDATED], ids=["released", "today's"])
def test_an_edited_file_is_kept_unless_forced(root, files):
    name = ".github/workflows/accuracy.yml"
    edited = files[name].replace("timeout-minutes: 180", "timeout-minutes: 600")
    (root / name).write_text(edited)
    output = update().output
    assert on_disk(root) == UPDATED | {name: edited}
    assert "-    timeout-minutes: 600" in output
    assert f"Kept {name}, which has been edited" in output
    update("--force")
    assert on_disk(root) == UPDATED


def test_an_edit_that_init_could_not_have_written_does_not_stop_the_other_files(root):
    name = ".github/workflows/accuracy.yml"
    edited = RELEASED[name].replace("-- tests", "-- ${{ vars.TESTS }}")
    (root / name).write_text(edited)
    update()
    assert on_disk(root) == UPDATED | {name: edited}


def test_an_update_needs_workflows_to_update(root):
    (root / "lib").mkdir()
    assert "lib-accuracy.yml: does not exist" in str(update("--project", "lib").exception)
    assert on_disk(root) == RELEASED
