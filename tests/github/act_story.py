"""The workflows that `tolbot init` writes, run by act: failure to green, a filter, a nightly run. See `make act`.

act runs the steps on this machine. It starts no workflow from another, so the story passes the events on. Only
setup-python and the artifact actions are replaced; tolbot's own action really installs it, into a throwaway venv.
"""

import fcntl
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from support import attention_project as attention
from support.conversation import SOURCE
from support.fake_github import shapes
from support.fake_github.hub import UPSTREAM
from support.project import REPOSITORY, Project

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
FAKE_ACTIONS = {
    "actions/setup-python": "python --version",
    "actions/upload-artifact": 'if [ -d "$FROM" ]; then set -- "$FROM"/*; elif [ -f "$FROM" ]; then set -- "$FROM"; '
    'else exit 0; fi; python -m zipfile -c "$UPLOADS/$NAME.zip" "$@"; echo "id=$NAME" >>"$GITHUB_OUTPUT"',
    "actions/download-artifact": 'python -m zipfile -e "$UPLOADS/$IDS.zip" "$FROM"',
}


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    """act reaches for the network whatever it is told, so it is given none."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through `make act`."
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


class Actions:
    def __init__(self, bot, workflows):
        self.bot, self.hub, self.folder = bot, bot.hub, bot.folder / "act"
        self.options = [f"--local-repository={SOURCE.action}={self._copy_of_tolbot()}"]
        for action in set(re.findall(r"uses: (actions/(?:setup-python|\w+-artifact)@\w+)", workflows)):
            self.options.append(f"--local-repository={action}={self._fake_action(action.partition('@')[0])}")
        venv.create(self.folder / "venv")
        packages = next((self.folder / "venv").glob("lib/*/site-packages"))
        (packages / "development.pth").write_text(sysconfig.get_path("purelib"))

    def measure(self, run, event, workflow="accuracy"):
        log, uploads = self.run(workflow, run.event, event, "plan", run.sha, run.id)
        for name, data in uploads.items():
            self.hub.upload(run, name, data)
        self.hub.finish(run)
        return log

    def run(self, workflow, event_name, event, job, commit=None, run_id=None):
        """Returns the log, and the artifacts by name."""
        place = self.folder / str(self.hub.next_id())
        (place / "uploads").mkdir(parents=True)
        (place / "event.json").write_text(json.dumps(event))
        checkout = self.hub.store.checkout(commit or self.hub.tip(), place / "checkout")
        rights = yaml.safe_load((checkout / f".github/workflows/{workflow}.yml").read_text())["jobs"][job][
            "permissions"
        ]
        variables = {
            "GITHUB_API_URL": self.hub.url,
            "GITHUB_SERVER_URL": self.hub.url,
            "GITHUB_REPOSITORY": UPSTREAM,
            "GITHUB_RUN_ID": run_id or place.name,
            "UPLOADS": place / "uploads",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one inverted.
        }
        command = [
            shutil.which("act"),
            event_name,
            f"--workflows=.github/workflows/{workflow}.yml",
            f"--eventpath={place / 'event.json'}",
            f"--secret=GITHUB_TOKEN={self.hub.token(rights)}",
            "--platform=ubuntu-latest=-self-hosted",
            "--container-daemon-socket=-",
            "--action-offline-mode",
            "--no-cache-server",
            "--artifact-server-addr=127.0.0.1",
            "--cache-server-addr=127.0.0.1",
            *(f"--env={name}={value}" for name, value in variables.items()),
            *self.options,
        ]
        environment = {
            "PATH": f"{self.folder / 'venv/bin'}:{os.defpath}",
            "HOME": str(place),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{place}/none.sock",
        }
        done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, {path.stem: path.read_bytes() for path in (place / "uploads").iterdir()}

    def _copy_of_tolbot(self):
        copy = self.folder / "tolbot"
        shutil.copytree(REPOSITORY / "bot", copy / "bot", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("action.yml", "pyproject.toml", "README.md"):
            shutil.copy(REPOSITORY / name, copy)
        return copy

    def _fake_action(self, action):
        inputs = {
            name: {"default": ""} for name in ("name", "path", "if-no-files-found", "python-version", "artifact-ids")
        }
        step = {
            "id": "step",
            "shell": "bash",
            "run": FAKE_ACTIONS[action],
            "env": {"NAME": "${{ inputs.name }}", "FROM": "${{ inputs.path }}", "IDS": "${{ inputs.artifact-ids }}"},
        }
        folder = self.folder / action
        folder.mkdir(parents=True)
        (folder / "action.yml").write_text(
            json.dumps(
                {
                    "inputs": inputs,
                    "outputs": {"artifact-id": {"value": "${{ steps.step.outputs.id }}"}},
                    "runs": {"using": "composite", "steps": [step]},
                }
            )
        )
        return folder


def initialised(folder: Path, files, *options):
    done = Project(folder, files).tolbot("init", "--repository", SOURCE.repository, "--commit", SOURCE.commit, *options)
    assert done.returncode == 0, done.stderr
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_fail_suggest_approve_commit_green(bare, hub, tmp_path):
    files = initialised(tmp_path / "project", {"model.py": attention.MODEL, "test_sanity.py": attention.SANITY})
    actions = Actions(bare, "".join(files.values()))
    base = hub.push(files)
    # Uploads reach the fake GitHub only when act ends, so the audit job of the same run must find none, and say so.
    assert "Audit: no results" in actions.measure(base, {"ref": "refs/heads/main", "after": base.sha})

    pull = bare.open(files={"test_model.py": attention.bfloat16_test(0.001)})
    run = hub.run_of(pull)
    log = actions.measure(run, {"action": "opened", "pull_request": shapes.pull(hub, pull)})
    assert f"Fetched the results of {base.sha[:7]}" in log
    assert "Success - Main Take the base branch's results" in log
    assert "::error file=test_model.py,line=8,title=cpu%3A bfloat16 rounding" in log

    _, uploads = actions.run("accuracy-report", "workflow_run", shapes.run_event(run), "report")
    assert bare.status(pull) == "failure"
    assert "bfloat16 rounding" in bare.comment(pull)
    assert "[HTML report]" in bare.comment(pull)
    assert b"pr-1.html" in uploads["accuracy-report-1"]

    said = hub.say(pull, "maintainer", f"/approve-tolerances {bare.digest(pull)}")
    actions.run("accuracy-command", "issue_comment", shapes.comment_event(said), "command")
    assert [entry["approved_by"] for entry in bare.entries(pull)] == ["maintainer"]
    assert bare.status(pull) == "success"

    # A maintainer lets the held run of the bot's commit start, and asks for a report.
    log = actions.measure(hub.run_of(pull), {"action": "synchronize", "pull_request": shapes.pull(hub, pull)})
    assert "::error" not in log
    actions.run("accuracy-report", "workflow_dispatch", {"inputs": {"pr": "1", "attempt": "1"}}, "report")
    assert "Measured at" not in bare.comment(pull)
    assert "approved by maintainer" in bare.comment(pull)
    assert bare.status(pull) == "success"


def test_a_filter_and_a_nightly_run_of_a_project_in_a_folder(bare, hub, tmp_path):
    own = {"lib/pyproject.toml": '[tool.tolbot]\npaths = ["lib/*"]\n', "lib/test_sanity.py": attention.SANITY}
    files = initialised(tmp_path / "project", own | {"lib/model.py": attention.MODEL}, "--project", "lib")
    actions, hub.workflow = Actions(bare, "".join(files.values())), ".github/workflows/lib-accuracy.yml"
    hub.finish(hub.push(files), "cancelled")

    pull = bare.open(files={"README.md": "A typo is gone.\n"})
    run = hub.run_of(pull)
    log = actions.measure(run, {"action": "opened", "pull_request": shapes.pull(hub, pull)}, "lib-accuracy")
    assert ("Run the tests" in log, run.artifacts) == (False, [])
    actions.run("lib-accuracy-report", "workflow_run", shapes.run_event(run), "report")
    assert (bare.status(pull), hub.statuses[-1][1]["context"]) == ("success", "tolbot/accuracy/lib")
    assert bare.description(pull).startswith("Not measured")

    hub.finish(hub.push({"lib/test_model.py": attention.bfloat16_test(0.001)}), "cancelled")
    actions.run("lib-accuracy-sweep", "schedule", {"schedule": "17 2 * * *"}, "nightly")
    nightly = list(hub.runs.values())[-1]
    assert (nightly.event, nightly.sha) == ("workflow_dispatch", hub.tip())
    actions.measure(nightly, {"ref": "refs/heads/main"}, "lib-accuracy")
    # A run that the default token started may end without an event.
    actions.run("lib-accuracy-sweep", "schedule", {"schedule": "37 * * * *"}, "report")
    (issue,) = hub.issues.values()
    assert (bare.status_of(nightly.sha), issue["title"]) == ("failure", "Accuracy of lib fails on main")
    assert "bfloat16 rounding" in issue["body"]
    assert "--twice" in issue["body"]
