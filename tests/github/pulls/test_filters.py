"""Pull requests that are not measured: path filters and drafts."""

import json

import pytest

from support import builders as b
from support.conversation import SETTINGS, on_a100, permissions, tolerances_file
from support.fake_github import shapes

BUG = on_a100(b.failing("logic"))
FILTERS = f'[tool.tolbot]\npaths = ["src/*"]\npaths-ignore = ["**/*.md"]\nskip-drafts = true\n{SETTINGS}'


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
    filtered = bare.open(files={"README.md": "", "src/deep/notes.md": "", "tools/release.py": ""})
    assert (plan(filtered), bare.status(filtered), bare.reports(filtered)) == (False, "success", [])
    assert bare.description(filtered).startswith("Not measured")
    moved = {"src/kernel.py": None, "attic/kernel.py": "KERNEL = 1\n"}
    lax = {"pyproject.toml": FILTERS.replace("src/*", "nothing")}
    for files in ({"src/deep/new.py": ""}, moved, lax, tolerances_file(b.entry())):
        assert plan(bare.open(files=files)), files


def test_a_list_of_files_that_may_be_truncated_is_measured(bare, plan, monkeypatch):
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
