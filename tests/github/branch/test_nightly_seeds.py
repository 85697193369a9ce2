"""The nightly run with `nightly-seeds`: its findings in the issue, and its results as a base."""

import pytest
from msgspec.structs import replace

from support import builders as b
from support.conversation import SETTINGS, on_a100
from support.project import Project
from tolbot.model.failure_rates import FailureRate

NIGHTLY_SEEDS = "[tool.tolbot]\nnightly-seeds = 40\n"
TEST = """
import torch

def test_softplus():
    x = torch.randn(200) * 5.4
    mine = torch.log1p(torch.exp(x.clamp(max=17)))
    torch.testing.assert_close(mine, torch.nn.functional.softplus(x), atol=1e-4, rtol=1e-5)
"""


def flaky(own=None, worst=None):
    """Results in which the check is `own` on the test's own input, and `worst` on input 7."""
    worst = replace(worst or b.failing("logic"), input_index=7, failure_rate=FailureRate(3, 40))
    return b.results(b.case(worst, own_input=b.case(own or b.check())), seeds=40)


@pytest.fixture
def bot(bare):
    bare.install(on_a100(), settings=NIGHTLY_SEEDS + SETTINGS)
    bare.sweep()
    return bare


def push(bot, results, files=None):
    return bot.finish(bot.hub.push(files or {"busy.py": f"N = {bot.hub.next_id()}\n"}), results)


def the_issue(hub):
    (issue,) = hub.issues.values()
    return issue


def test_a_rare_bug_goes_from_the_nightly_run_to_the_issue(bare, hub, tmp_path):
    settings = f'{NIGHTLY_SEEDS}[tool.tolbot.targets.cpu]\ndevice = "cpu"\n'
    bare.install(settings=settings, files={"test_it.py": TEST})
    run = hub.dispatched()
    project = Project(hub.store.checkout(run.sha, tmp_path / "nightly"))
    _, results = project.run("--target", "cpu", "--no-diagnose", env={"GITHUB_EVENT_NAME": run.event})
    bare.finish(run, results)
    bare.sweep()
    body = the_issue(hub)["body"]
    assert all(text in body for text in ("Tests fail on other inputs", "test_softplus", "of 40 inputs", "--input"))
    assert "first bad commit" not in body


def test_only_a_nightly_run_closes_the_issue(bot, hub):
    bot.finish(hub.dispatched(), flaky())
    for _ in range(6):  # They land before a sweep has seen the nightly run.
        push(bot, on_a100())
    bot.sweep()
    assert (the_issue(hub)["state"], "3 of 40 inputs" in the_issue(hub)["body"]) == ("open", True)

    hub.requests.clear()
    bot.sweep()
    assert not [line for line in hub.requests if not line.startswith("GET") or line.endswith("/zip")]

    bot.report(bad := push(bot, on_a100(b.nonfinite())))
    body = the_issue(hub)["body"]
    assert (f"The first bad commit is {bad.sha}." in body, "Tests fail on other inputs" in body) == (True, True)
    bot.report(push(bot, on_a100()))
    body = the_issue(hub)["body"]
    assert (the_issue(hub)["state"], "3 of 40 inputs" in body, "first bad" in body) == ("open", True, False)

    bot.finish(hub.dispatched())  # No results arrive.
    bot.report(push(bot, on_a100()))
    assert the_issue(hub)["state"] == "open"
    bot.report(bot.finish(hub.dispatched(), on_a100(seeds=40)))
    assert (the_issue(hub)["state"], "did not try" in the_issue(hub)["body"]) == ("closed", False)


def test_the_commit_after_a_flaky_night_is_blamed_for_its_own_failure(bot, hub):
    bot.report(night := bot.finish(hub.dispatched(), flaky()))
    assert (bot.status_of(night.sha), hub.statuses[-1][1]["description"][:22]) == ("success", "Fails on other inputs.")
    bot.report(bad := push(bot, on_a100(b.nonfinite())))
    assert f"The first bad commit is {bad.sha}.** Its parent, {night.sha}, passed" in the_issue(hub)["body"]


def test_without_the_setting_the_issue_closes_and_says_what_was_not_tried(bot, hub):
    bot.report(bot.finish(hub.dispatched(), flaky()))
    bot.report(push(bot, on_a100(), {"pyproject.toml": SETTINGS}))
    assert (the_issue(hub)["state"], "did not try other inputs" in the_issue(hub)["body"]) == ("closed", True)


@pytest.mark.parametrize(
    ("base", "head", "status"),
    [
        pytest.param(flaky(), b.check(), "success", id="unchanged"),
        pytest.param(flaky(), b.failing("logic"), "failure", id="not-excused"),
        pytest.param(flaky(b.check(0.00001)), b.check(0.009), "failure", id="drift-is-still-seen"),
        pytest.param(flaky(b.failing()), b.failing(), "success", id="not-blamed-for-the-cause-on-another-input"),
    ],
)
def test_as_a_base_it_counts_on_the_own_inputs(bot, hub, base, head, status):
    bot.report(bot.finish(hub.dispatched(), base))
    assert bot.status(bot.open(on_a100(head))) == status
