"""`tolbot init`, and the workflows that it writes."""

import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
import yaml
from typer.testing import CliRunner

from support.fake_github.store import git
from support.project import REPOSITORY, Project
from tolbot.cli.app import app
from tolbot.github.init import source
from tolbot.github.init.source import Source
from tolbot.github.init.workflows import Choices, render
from tolbot.model.settings import Target, load_settings
from tolbot.model.tolerances_file import load_tolerances

SHA = "0123456789abcdef0123456789abcdef01234567"
PINNED = ("--repository", "acme/tolbot", "--commit", SHA)
SOURCES = [Source("acme/tolbot", SHA), Source("https://git.example/tolbot.git", SHA), Source("."), Source()]


@pytest.fixture
def root(tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet", "--template=", "--initial-branch=trunk")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def init(*arguments):
    return CliRunner().invoke(app, ["init", *arguments])


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def accuracy(root):
    return (root / ".github/workflows/accuracy.yml").read_text()


def test_it_sets_a_repository_up_from_any_of_its_folders(root, monkeypatch):
    (root / "src").mkdir()
    monkeypatch.chdir(root / "src")
    targets = ("--target", "a100", "--target", "a100-tf32", "--target", "ascend-910b", "--target", "cpu")
    assert init(*targets, *PINNED, "--", "tests", "-k", "not slow; $(id)").exit_code == 0
    assert load_settings(root).targets == {
        "a100": Target(device="cuda", runs_on=("self-hosted", "a100")),
        "a100-tf32": Target(device="cuda", mode="tf32", runs_on=("self-hosted", "a100")),
        "ascend-910b": Target(device="npu", runs_on=("self-hosted", "ascend-910b")),
        "cpu": Target(device="cpu", runs_on=("ubuntu-latest",)),
    }
    written = contents(root)
    assert len(written) == 8
    assert len(load_tolerances(root / "tolerances.json")) == 0
    assert yaml.safe_load(written[".github/actionlint.yaml"])["self-hosted-runner"]["labels"] == ["a100", "ascend-910b"]
    assert all(line.startswith(b"#") for line in written[".github/CODEOWNERS"].splitlines())
    for words in (f"uses: acme/tolbot@{SHA}", 'branches: ["trunk"]', "-- tests -k 'not slow; $(id)' ||"):
        assert words in accuracy(root)


def test_it_overwrites_nothing(root):
    own = {
        "pyproject.toml": b'\xef\xbb\xbf[project]\r\nname = "x"\r\n[tool.tolbot]\r\ntimeout = 5',
        "tolerances.json": b"mine",
        "CODEOWNERS": b"* @acme/all\n",
        ".github/workflows/accuracy.yml": b"mine",
    }
    for name, data in own.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    output = init(*PINNED).output
    after = contents(root)
    assert after["pyproject.toml"].startswith(own.pop("pyproject.toml") + b"\r\n\r\n[tool.tolbot.targets.cpu]\r\n")
    assert own.items() <= after.items()
    assert ".github/CODEOWNERS" not in after
    assert "Kept .github/workflows/accuracy.yml, which differs" in output
    assert init(*PINNED).exit_code == 0
    assert contents(root) == after


def test_settings_that_cannot_be_appended_to_are_printed(root):
    (root / "pyproject.toml").write_text("[tool]\ntolbot = { timeout = 5 }\n")
    assert "Add these targets yourself:\n[tool.tolbot.targets.cpu]" in init(*PINNED).output
    assert (root / "pyproject.toml").read_text() == "[tool]\ntolbot = { timeout = 5 }\n"


def test_a_new_target_has_only_settings_that_older_releases_know(root):
    init(*PINNED)
    assert re.findall(r"(?m)^(\S+) =", (root / "pyproject.toml").read_text()) == ["device", "mode", "shards", "runs-on"]


def test_a_target_of_unknown_hardware_is_pointed_out(root):
    assert "Set `device` for rack.7" in init("--target", "rack.7", *PINNED).output
    assert list(load_settings(root).targets) == ["rack.7"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--target", "a b"], "is not a name"),
        (["--project", "../other"], "is not a project's folder"),
        (["--project", "absent"], "is not a folder"),
        (["--force"], "goes with --update"),
        (["--repository", "https://me:secret@git.example/x", "--commit", SHA], "without a password"),
        (["--repository", "acme/tolbot", "--commit", "main"], "full commit hash"),
        ([*PINNED, "--", "${{ secrets.X }}"], "can't be written into a workflow"),
    ],
)
def test_bad_options_write_nothing(root, arguments, words):
    assert words in str(init(*arguments).exception)
    assert contents(root) == {}


def installed_from(monkeypatch, folder, origin):
    (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(source.metadata, "distribution", lambda name: metadata.PathDistribution(folder))


@pytest.mark.parametrize(
    ("url", "line"),
    [
        ("https://github.com/acme/tolbot.git", f"uses: acme/tolbot@{SHA}"),
        ("ssh://git@github.com/acme/tolbot", f"uses: acme/tolbot@{SHA}"),
        ("https://token@git.example/tools/tolbot", f'"git+https://git.example/tools/tolbot@{SHA}"'),
        ("file:///nowhere/tolbot", "vars.TOLBOT_SOURCE"),
    ],
)
def test_it_pins_the_commit_that_it_was_installed_from(root, tmp_path_factory, monkeypatch, url, line):
    installed_from(monkeypatch, tmp_path_factory.mktemp("info"), {"url": url, "vcs_info": {"commit_id": SHA}})
    init()
    assert line in accuracy(root)


def test_a_clone_gives_its_remote_and_its_head(root, tmp_path_factory, monkeypatch):
    git(root, "commit", "--quiet", "--allow-empty", "--message", "First")
    installed_from(monkeypatch, tmp_path_factory.mktemp("info"), {"url": root.as_uri(), "dir_info": {}})
    head = git(root, "rev-parse", "HEAD").decode().strip()
    assert source.find_source(None, None) == Source()
    assert source.find_source("acme/tolbot", None).action == f"acme/tolbot@{head}"
    git(root, "remote", "add", "origin", "git@github.com:acme/mine.git")
    assert source.find_source(None, None).action == f"acme/mine@{head}"


def test_it_works_from_a_wheel_and_makes_up_no_source(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=REPOSITORY, check=True
    )
    site = folder / "site"
    subprocess.run([sys.executable, "-m", "zipfile", "-e", next(folder.glob("*.whl")), site], check=True)
    project, environment = Project(root), {"PYTHONPATH": str(site)}
    assert project.python("-c", "import tolbot; print(tolbot.__file__)", env=environment).stdout.startswith(str(site))
    assert "TOLBOT_SOURCE" in project.tolbot("init", "--target", "a100", env=environment).stdout
    assert "git+${TOLBOT_SOURCE:?" in accuracy(root)
    assert "--commit: is needed too" in project.tolbot("init", "--repository", "acme/tolbot", env=environment).stderr


@pytest.mark.parametrize("origin", SOURCES, ids=["action", "address", "here", "unknown"])
def test_jobs_that_can_write_never_meet_the_pull_requests_code(origin):
    measuring, *writing = render(Choices(origin, "main", "true")).values()
    assert "secrets." not in measuring
    assert {right for job in yaml.safe_load(measuring)["jobs"].values() for right in job["permissions"].values()} == {
        "read"
    }
    for job in (job for text in writing for job in yaml.safe_load(text)["jobs"].values()):
        assert job["runs-on"] == "ubuntu-latest"
        checkouts = [step["with"] for step in job["steps"] if "checkout" in step.get("uses", "")]
        assert checkouts == [{"persist-credentials": False}] * origin.is_here
        assert not any("${{" in step.get("run", "") for step in job["steps"])
    used = re.findall(r" uses: (\S+)", "".join([measuring, *writing]))
    assert all(re.fullmatch(r"\./|\S+@[0-9a-f]{40}", action) for action in used)


def test_our_own_workflows_are_what_init_writes(root):
    """`make own-workflows` writes them again."""
    recipe = re.search(r"(?m)^\t\$\(BIN\)/tolbot (init .*)$", (REPOSITORY / ".ci" / "extras.mk").read_text())[1]
    (root / "kernels.py").write_text("import triton\n")
    subprocess.run(["sh", "-c", f'"$0" -m tolbot {recipe}', sys.executable], check=True)
    written = {name: data for name, data in contents(root).items() if "/workflows/" in name}
    assert len(written) == 4
    assert written == {name: (REPOSITORY / name).read_bytes() for name in written}
    assert load_settings(root).targets.items() <= load_settings(REPOSITORY).targets.items()


@pytest.mark.parametrize(("name", "right"), [("cpu-tf32", "cpu-emulated-tf32"), ("a100-emulated-tf32", "a100-tf32")])
def test_a_target_that_could_never_run_is_refused(root, name, right):
    done = Project(root).tolbot("init", "--target", name, *PINNED)
    assert (done.returncode, f"Use {right}." in done.stderr) == (2, True)
    assert not (root / ".github").exists()


def test_it_claims_no_pin_for_workflows_that_it_kept(root):
    assert f"at {SHA}" in init(*PINNED).output
    assert "other/tolbot" not in init("--repository", "other/tolbot", "--commit", SHA).output


def test_a_project_in_a_folder_gets_its_own_files_and_leaves_the_roots_alone(root):
    init(*PINNED)
    before = contents(root)
    (root / "packages/speech").mkdir(parents=True)
    assert (
        '"tolbot/accuracy/packages/speech"' in init("--project", "packages/speech/", "--target", "a100", *PINNED).output
    )
    assert before.items() <= contents(root).items()
    assert list(load_settings(root / "packages/speech").targets) == ["a100"]
    assert (root / "packages/speech/tolerances.json").is_file()
    own = [yaml.safe_load(path.read_text()) for path in root.glob(".github/workflows/packages-speech-accuracy*")]
    assert [workflow["env"] for workflow in own] == [{"TOLBOT_PROJECT": "packages/speech"}] * 4
    assert init("--project", "packages/speech", "--update", *PINNED).output.count("is up to date") == 4


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (">=3.9", '"3.11"'),
        ("~=3.13.2", '"3.13"'),
        ("==3.12.4", '"3.12.4"'),
        ("<3.11", "Widen it"),
        ("new", "Correct it"),
    ],
)
def test_the_tests_python_follows_the_project(root, wanted, words):
    (root / "pyproject.toml").write_text(f'[project]\nrequires-python = "{wanted}"\n')
    assert words in str(init(*PINNED).exception or re.findall("python-version: .*", accuracy(root))[1])
