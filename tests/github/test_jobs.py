"""The steps of the accuracy workflow."""

import json

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions, tolerances_file
from support.fake_github import shapes
from tolbot.model.results_file import load_results, save_results


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    return tmp_path


def test_targets_and_shards_form_the_matrix(bare, root):
    (root / "pyproject.toml").write_text(f'{ASCEND}shards = 2\n[tool.tolbot.targets.cpu]\ndevice = "cpu"\n')
    bare.env["GITHUB_OUTPUT"] = str(root / "output")
    bare.succeed(["plan"], {}, {})
    ascend = {"target": "ascend-910b", "shards": 2, "labels": ["self-hosted", "ascend-910b"], "hosted": False}
    cpu = {"target": "cpu", "shards": 1, "shard": 1, "labels": ["ubuntu-latest"], "hosted": True}
    jobs = json.loads((root / "output").read_text().removeprefix("jobs="))
    assert jobs == [ascend | {"shard": 1}, ascend | {"shard": 2}, cpu]


@pytest.mark.parametrize(("settings", "words"), [("", "tolbot init"), (f"{ASCEND}shards = 257", "GitHub runs 256")])
def test_a_matrix_that_cannot_run_is_refused(bare, root, settings, words):
    (root / "pyproject.toml").write_text(settings)
    assert words in str(bare.tolbot(["plan"], {}, {}).exception)


def test_a_runner_fetches_its_targets_base_and_goes_on_without(bare, hub, root):
    base = bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    pull = bare.open()
    bare.finish(hub.push({"later.py": ""}), on_a100(), on_ascend())
    bare.env["GITHUB_SHA"] = hub.run_of(pull).sha
    event, rights = {"pull_request": shapes.pull(hub, pull)}, permissions("accuracy", "plan")
    bare.succeed(["base", "--target", "ascend-910b", "--out", root / "base"], event, rights)
    runs = [load_results(path).run for path in (root / "base").iterdir()]
    assert [(run.target, run.commit) for run in runs] == [("ascend-910b", base.sha)]
    assert "could not be fetched" in bare.succeed(["base", "--target", "a", "--out", root / "no"], event, {}).stderr


def test_annotations_mark_the_failing_lines_and_carry_no_commands(bare, root):
    odd = b.failing("logic", file="tests/a,b.py", line=7, diagnosis=b.diagnosis("logic", explanation="100%\n::stop::"))
    more = [b.failing(name=f"check {n}", line=20 + n // 2) for n in range(40)]
    save_results(root / "results.json", on_a100(odd, *more, shard=(2, 3)))
    lines = bare.succeed(["annotate", "results.json"], {}, {}).stdout.splitlines()
    assert lines[0].startswith("::error file=tests/a%2Cb.py,line=7,title=a100-tf32%3A not rounding")
    assert r"100%25\n::stop::" in lines[0]
    assert "atol 0.005 → 0.05" in lines[1]
    assert len({line.split(",")[1] for line in lines}) == len(lines) == 10
    assert "isn't rounding" in bare.summary.read_text()
    assert "sent no results" not in bare.summary.read_text()


def test_the_default_branch_gets_the_audit_as_its_summary(bare):
    stale = b.entry(test="tests/test_conv.py::test_gone", device="cuda", chip="a100", mode="tf32")
    needed_on_ascend = b.entry(test="tests/test_conv.py::test_on_every_device")
    run = bare.install(on_a100(), settings=SETTINGS + ASCEND, files=tolerances_file(stale, needed_on_ascend))
    bare.env["GITHUB_RUN_ID"] = str(run.id)
    bare.succeed(["audit"], {}, permissions("accuracy", "audit"))
    summary = bare.summary.read_text()
    assert summary.startswith("**Audit:")
    assert "test_gone" in summary
    assert "test_on_every_device" not in summary
    assert "ascend-910b sent no results" in summary
