"""Sparing the hardware and the token: optional targets, filters, and results that come in parts."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions, tolerances_file
from support.fake_github import shapes
from tolbot.github.results import progress

BUG = on_a100(b.failing("logic"))
OPTIONAL = f"{SETTINGS}{ASCEND}optional = true\n"
FILTERS = f'[tool.tolbot]\npaths = ["src/*"]\npaths-ignore = ["**/*.md"]\nskip-drafts = true\n{SETTINGS}'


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


def test_part_of_a_run_can_fail_but_can_neither_pass_nor_be_approved(bare, hub):
    bare.install(on_a100(b.check(0.004)), on_ascend(), settings=SETTINGS + ASCEND)
    good, bad = bare.open(), bare.open()
    bare.leave_open(hub.run_of(good), "ascend-910b", on_a100())
    bare.leave_open(hub.run_of(bad), "ascend-910b", on_a100(b.failing(error=0.008)))
    bare.sweep()
    assert (bare.status(good), bare.description(good)) == ("pending", "Waiting for ascend-910b")
    assert (bare.status(bad), bare.description(bad)) == ("failure", "1 tolerance change to review (so far)")
    assert "are not in" in bare.say(bad, "maintainer", "/approve-tolerances 0123456789ab")
    hub.requests.clear()
    bare.sweep()
    assert not [line for line in hub.requests if line.endswith("/zip")]
    bare.measure(good, on_ascend())
    assert bare.status(good) == "success"


@pytest.mark.parametrize(
    ("job", "conclusion", "words"),
    [
        ("measure (a100-tf32, 1/1)", "failure", "Its job failed"),
        ("measure (a100-tf32, 1/1)", "cancelled", "No runner has taken its job"),
        ("measure", "skipped", "Its job was skipped"),
        ("plan", "failure", "A job that it needs failed"),
    ],
)
def test_a_missing_result_says_what_became_of_its_job(bot, hub, job, conclusion, words):
    pull = bot.open()
    hub.set_job(hub.run_of(pull), job, "completed", conclusion)
    bot.measure(pull)
    assert (bot.status(pull), words in bot.comment(pull)) == ("failure", True)


@pytest.fixture
def plan(bare, hub, tmp_path, monkeypatch):
    """Runs the plan job, ends the run if it has no jobs, and says whether it has any."""
    bare.install(on_a100(), settings=FILTERS, files={"src/kernel.py": "KERNEL = 1\n"})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(SETTINGS)

    def run(pull):
        event = {"pull_request": shapes.pull(hub, pull)}
        jobs = json.loads(bare.succeed(["plan", "--filters"], event, permissions("accuracy", "plan")).stdout)
        if not jobs:
            hub.set_job(hub.run_of(pull), "measure", "completed", "skipped")
            bare.measure(pull)
        return bool(jobs)

    return run


def test_paths_are_filtered_by_the_settings_of_the_base(bare, plan):
    spared = bare.open(files={"README.md": "", "src/deep/notes.md": "", "tools/release.py": ""})
    assert (plan(spared), bare.status(spared), bare.reports(spared)) == (False, "success", [])
    assert bare.description(spared).startswith("Not measured")
    moved = {"src/kernel.py": None, "attic/kernel.py": "KERNEL = 1\n"}
    lax = {"pyproject.toml": FILTERS.replace("src/*", "nothing")}
    for files in ({"src/deep/new.py": ""}, moved, lax, tolerances_file(b.entry())):
        assert plan(bare.open(files=files)), files


def test_a_list_of_files_that_may_be_cut_short_is_measured(bare, plan, monkeypatch):
    monkeypatch.setattr("tolbot.github.pulls.filters.MOST_FILES", 2)
    assert plan(bare.open(files={"a.md": "", "b.md": ""}))


def test_a_run_that_skips_itself_does_not_pass_and_one_that_measured_counts(bare, hub, plan):
    dodging = bare.open(files={"src/kernel.py": ""})
    hub.set_job(hub.run_of(dodging), "measure", "completed", "skipped")
    bare.measure(dodging)
    assert [bare.status(pull) for pull in (dodging, bare.open(BUG, files={"a.md": ""}))] == ["failure", "failure"]


def test_a_draft_is_pending_until_it_is_ready_and_measured(bare, hub, plan):
    pull = bare.open(files={"src/kernel.py": ""}, draft=True)
    assert (plan(pull), bare.status(pull)) == (False, "pending")
    assert "ready for review" in bare.description(pull)
    pull.draft = False
    hub.move(pull.repo, pull.branch, hub.head(pull))
    assert plan(pull)
    bare.measure(pull, on_a100())
    assert bare.status(pull) == "success"


def test_a_push_marks_the_comment_as_outdated_until_its_results_come(bot, hub):
    pull = bot.open(BUG)
    bot.push(pull)
    for _ in range(2):
        bot.reporter(shapes.run_event(hub.run_of(pull)) | {"action": "requested"})
    assert bot.comment(pull).count("an earlier report") == 1
    bot.measure(pull, BUG)
    assert "an earlier report" not in bot.comment(pull)


def test_a_sweep_stops_at_its_budget_and_the_next_goes_on(bot, hub, monkeypatch):
    monkeypatch.setattr("tolbot.github.sweep.BUDGET", 25)
    pulls = [bot.open(), bot.open()]
    for pull in pulls:
        bot.finish(hub.run_of(pull), BUG)
    assert "The next sweep goes on" in bot.sweep().stdout
    assert {bot.status(pull) for pull in pulls} == {"failure", None}
    bot.sweep()
    assert {bot.status(pull) for pull in pulls} == {"failure"}


def test_a_group_stops_waiting_for_a_base_that_no_runner_takes(bot, hub):
    hub.clock -= timedelta(hours=5)
    hub.push({"late.py": ""})
    group = bot.finish(hub.enqueue(bot.open()), BUG)
    bot.report(group)
    assert bot.status_of(group.sha) == "failure"


def test_an_expired_pass_still_falls_with_its_approval(bot, hub):
    pull = bot.open(BUG)
    command = hub.say(pull, "maintainer", f"/approve-tolerances {bot.digest(pull)} cause:logic reason: known")
    bot.answer(command)
    hub.run_of(pull).artifacts[0]["expired"] = True
    bot.reporter({}, "--pr", pull.number)
    assert bot.status(pull) == "success"
    del hub.comments[command["id"]]
    bot.sweep()
    assert bot.status(pull) == "failure"
    assert "An approval has lapsed" in bot.comment(pull)
    assert "They have expired. Push a commit" in bot.comment(pull)
