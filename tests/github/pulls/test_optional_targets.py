"""Targets that are reported but never waited for."""

from types import SimpleNamespace

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, tolerances_file
from support.fake_github import shapes
from tolbot.github.results import progress

BUG = on_a100(b.failing("logic"))
OPTIONAL = f"{SETTINGS}{ASCEND}optional = true\n"


def test_an_optional_targets_bug_is_reported_and_does_not_block(bare):
    bare.install(on_a100(), on_ascend(), settings=OPTIONAL)
    pull = bare.open(on_a100(), on_ascend(0.5, diagnosis=b.diagnosis("logic")))
    assert bare.description(pull) == "Passed, with 1 failure that isn't rounding (on optional targets)"
    assert "differs in float64 too (optional target)" in bare.comment(pull)
    assert [bare.status(one) for one in (pull, bare.open(BUG, on_ascend()))] == ["success", "failure"]


def test_an_entry_that_is_loosened_for_an_optional_target_still_needs_review(bare):
    bare.install(on_a100(), on_ascend(), settings=OPTIONAL)
    files = tolerances_file(b.entry(0.5, device="npu"))
    assert bare.status(bare.open(on_a100(), on_ascend(atol=0.5, replaced=b.CODE), files=files)) == "failure"


def test_a_pull_request_cannot_make_a_target_optional_but_its_base_can(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open(on_a100(), files={"pyproject.toml": OPTIONAL})
    assert bare.status(pull) == "failure"
    hub.push({"pyproject.toml": OPTIONAL})
    bare.sweep()
    assert bare.status(pull) == "success"


@pytest.mark.parametrize("queued", [False, True], ids=["pull request", "merge group"])
def test_nothing_waits_for_an_optional_target(bare, hub, monkeypatch, queued):
    """The run stays open, so the reporter that heard it start has to see the other jobs end."""
    bare.install(on_a100(), on_ascend(), settings=OPTIONAL)
    pull = bare.open()
    run, before = hub.enqueue(pull) if queued else hub.run_of(pull), []

    def meanwhile(seconds):
        before.append(bare.status_of(run.head_sha))
        bare.leave_open(run, "ascend-910b", on_a100())

    monkeypatch.setattr(progress, "time", SimpleNamespace(sleep=meanwhile))
    bare.reporter(shapes.run_event(run) | {"action": "requested"})
    assert (before, bare.status_of(run.head_sha), hub.comments) == (["pending"], "success", {})


def test_a_retest_does_not_wait_for_a_job_that_nothing_waits_for(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=OPTIONAL)
    pull = bare.open()
    run = bare.leave_open(hub.run_of(pull), "ascend-910b", BUG)
    hub.set_job(run, "measure (ascend-910b, 1/1)", "in_progress")
    assert "hasn't finished" in bare.say(pull, "colleague", "/retest-accuracy a100-tf32")
    hub.set_job(run, "measure (ascend-910b, 1/1)", "queued")
    assert "Retesting `a100-tf32`" in bare.say(pull, "colleague", "/retest-accuracy a100-tf32")
    assert (run.attempt, run.jobs["measure (a100-tf32, 1/1)"]["status"]) == (2, "queued")
