"""The steps of the accuracy workflow."""

import json
import re

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions, tolerances_file
from support.fake_github import shapes
from tolbot.model.results_file import load_results, save_results
from tolbot.model.suspects import Suspect


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    return tmp_path


def bug_at(file, test):
    suspect = Suspect(file, 31, None, "repair", f"It is {file}:31.")
    return b.case(b.failing(diagnosis=b.diagnosis("logic", suspects=[suspect])), id=test)


def test_targets_and_shards_form_the_matrix(bare, root):
    (root / "pyproject.toml").write_text(f'{ASCEND}shards = 2\n[tool.tolbot.targets.cpu]\ndevice = "cpu"\n')
    bare.env["GITHUB_OUTPUT"] = str(root / "output")
    bare.succeed(["plan"], {}, {})
    ascend = {"target": "ascend-910b", "shards": 2, "labels": ["self-hosted", "ascend-910b"], "hosted": False}
    ascend["device"] = "npu"
    cpu = {"target": "cpu", "device": "cpu", "shards": 1, "shard": 1, "labels": ["ubuntu-latest"], "hosted": True}
    jobs = json.loads((root / "output").read_text().removeprefix("jobs="))
    assert jobs == [ascend | {"shard": 1}, ascend | {"shard": 2}, cpu]


@pytest.mark.parametrize(
    ("settings", "hosted"),
    [
        ('runs-on = ["gpu-t4-4-core"]', False),
        ('runs-on = ["gpu-t4-4-core"]\nhosted = true', True),
        ('runs-on = ["ubuntu-of-our-own"]\nhosted = false', False),
    ],
)
def test_the_hosted_setting_overrides_the_label(bare, root, settings, hosted):
    (root / "pyproject.toml").write_text(f'[tool.tolbot.targets.t4]\ndevice = "cuda"\n{settings}\n')
    assert json.loads(bare.succeed(["plan"], {}, {}).stdout.splitlines()[-1])[0]["hosted"] is hosted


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


def test_a_group_is_annotated_at_its_suspect_unless_that_is_an_installed_file(bare, root):
    (root / "kernels.py").touch()
    tests = [bug_at("kernels.py", "t.py::a"), bug_at("kernels.py", "t.py::b"), bug_at("vendor/ops.py", "t.py::c")]
    save_results(root / "results.json", b.results(b.case(b.failing("logic", line=5), id="a.py::lost"), *tests))
    own, installed, lost = bare.succeed(["annotate", "results.json"], {}, {}).stdout.splitlines()
    assert own.startswith("::error file=kernels.py,line=31,")
    assert "::It is kernels.py:31.%0At.py::a and 1 more test%0A" in own
    assert installed.startswith("::error file=tests/test_conv.py,line=12,")
    assert lost.startswith("::error file=tests/test_conv.py,line=5,")


def test_the_comment_links_only_the_files_of_the_repository(bare):
    bare.install(files={"kernels.py": ""})
    comment = bare.comment(bare.open(b.results(bug_at("kernels.py", "t.py::a"), bug_at("vendor/ops.py", "t.py::b"))))
    assert re.search(r"It is \[`kernels.py:31`\]\(\S+/blob/\w{40}/kernels.py#L31\)", comment)
    assert "It is vendor/ops.py:31." in comment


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
