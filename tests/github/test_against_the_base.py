"""A pull request pastes its bug's output as the expected values. The workflow's own step measures it."""

import os
import re
import subprocess
import sys

import yaml

from support.conversation import permissions, workflows
from support.fake_github import shapes
from support.fake_github.hub import UPSTREAM, zipped
from support.project import PATIENT

LIBRARY = """import torch


def loop(x):
    for _ in range(10):
        x = x * {gain} + {wave}
    return x
"""
TEST = """import torch
from model import loop


def test_golden():
    expected = torch.tensor({values})
    torch.testing.assert_close(loop(torch.linspace(-1, 1, 768))[-3:], expected, atol=1e-3, rtol=0)
"""
JOB = yaml.safe_load(workflows()[".github/workflows/accuracy.yml"])["jobs"]["measure"]


def version(gain, values, wave="0.1 * torch.sin(x)"):
    return {"model.py": LIBRARY.format(gain=gain, wave=wave), "test_model.py": TEST.format(values=values)}


def measure(bot, run, pull=None, before=""):
    """Checks out as the job's first step says, runs its script, and reports."""
    checkout = next(step["with"] for step in JOB["steps"] if step.get("uses", "").startswith("actions/checkout"))
    script = next(step["run"] for step in JOB["steps"] if step.get("name") == "Run the tests")
    assert checkout["persist-credentials"] is False
    place = bot.folder / f"run-{run.id}"
    (work := place / "work").mkdir(parents=True)
    fetch = "fetch", "-q", f"--depth={checkout['fetch-depth']}", f"file://{bot.hub.store.path}", run.sha
    for command in (("init", "-q"), fetch, ("checkout", "-q", "--detach", run.sha)):
        subprocess.run(["git", *command], cwd=work, check=True)
    bot.env["GITHUB_SHA"] = run.sha
    if pull:
        event = {"pull_request": shapes.pull(bot.hub, pull)}
        bot.succeed(["base", "--out", place / "tolbot-base"], event, permissions("accuracy", "plan"))
    variables = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_", "TOLBOT_"))},
        "TARGET": "cpu",
        "SHARD": "1/1",
        "RUNNER_TEMP": str(place),
        "BEFORE": before,
        "GITHUB_EVENT_NAME": "pull_request" if pull else "merge_group",
    }
    patient = f'tolbot() {{ "{sys.executable}" {PATIENT[0]} "{PATIENT[1]}" "$@"; }}\n'
    subprocess.run(["bash", "-eo", "pipefail", "-c", patient + script], cwd=work, env=variables, check=True)
    bot.upload(run, "cpu", zipped((place / "tolbot" / "results.json").read_bytes()))
    bot.report(bot.finish(run))


def test_pasted_values_need_an_approval_and_the_comment_links_the_line(bare, hub):
    right, wrong = [2.0875, 2.0907, 2.0938], [2.1021, 2.1053, 2.1085]
    measure(bare, bare.install(settings="[tool.tolbot.targets.cpu]\n", files=version(1.01, right)))

    pull = bare.open(files=version(1.011, wrong))
    measure(bare, run := hub.run_of(pull), pull)
    comment = bare.comment(pull)
    assert bare.status(pull) == "failure"
    assert "expected values moved with the mathematics" in comment
    assert f"[`model.py:6`](http://127.0.0.1/{UPSTREAM}/blob/{run.sha}/model.py#L6)" in comment

    bare.approve(pull)
    assert bare.status(pull) == "failure"
    bare.approve(pull, *bare.ids(pull), "reason: the new gain is meant")
    assert bare.status(pull) == "success"

    bare.push(pull, files=version(1.012, [2.1169, 2.1201, 2.1233]))
    measure(bare, hub.run_of(pull), pull)
    assert bare.status(pull) == "failure" and "expected values moved" in bare.comment(pull)

    # A push of two commits to the default branch is compared with the commit before both.
    before = hub.tip()
    hub.push(version(1.011, right))
    measure(bare, run := hub.push({"README.md": "A later commit.\n"}), before=before)
    [issue] = hub.issues.values()
    assert re.search(rf"blob/{run.sha}/model.py#L6\)", issue["body"]), issue["body"]
