"""What `tolbot init` guesses, and what it prints."""

import json
import re
from importlib import metadata

import pytest
from typer.testing import CliRunner

from support.fake_github.store import git
from tolbot.cli.app import app
from tolbot.github.init import source
from tolbot.github.init.install import guess_install
from tolbot.model.setting_values import implied_device_and_mode
from tolbot.model.settings import load_settings
from tolbot.protocol.requirements import SUPPORTED_TORCH, SUPPORTED_TRITON

SHA = "1" * 40
PINNED = ("--repository", "acme/tolbot", "--commit", SHA)
EXTRAS = "[project.optional-dependencies]\n"
INSTALLS = {
    "test before dev": ({"pyproject.toml": EXTRAS + "dev = []\ntests = []\ndocs = []"}, "--editable '.[tests]'"),
    "dev": ({"pyproject.toml": EXTRAS + "dev = []\ntest-gpu = []"}, "--editable '.[dev]'"),
    "group": (
        {"pyproject.toml": EXTRAS + "dev = []\n[dependency-groups]\ntest = []\nlint = []"},
        "'pip>=25.1' && --group test --editable .",
    ),
    "group of no package": ({"pyproject.toml": "[dependency-groups]\ndev = []"}, "'pip>=25.1' && --group dev"),
    "dynamic": (
        {"pyproject.toml": "[project]\n[tool.setuptools.dynamic.optional-dependencies]\ntest = {file = 't.txt'}"},
        "--editable '.[test]'",
    ),
    "rye": ({"pyproject.toml": "[project]\n[tool.rye]\ndev-dependencies = ['a >= 1']"}, "'a>=1' --editable ."),
    "pdm": ({"pyproject.toml": "[tool.pdm.dev-dependencies]\ntest = ['a', '-e ./b']\ndev = ['c']"}, "a"),
    "files": (
        dict.fromkeys(
            ["requirements.txt", "requirements-dev.txt", "requirements-docs.txt", "tests/requirements.txt"], ""
        ),
        "--requirement requirements.txt --requirement tests/requirements.txt",
    ),
    "folder": (
        dict.fromkeys(["requirements/_tests.txt", "requirements/test-gpu.txt"], ""),
        "--requirement requirements/_tests.txt",
    ),
    "setup.cfg": (
        {"setup.py": "", "setup.cfg": "[options.extras_require]\ntesting =\n  a%b\n"},
        "--editable '.[testing]'",
    ),
    "setup.py": ({"setup.py": "setup(cmdclass={'test': T}, extras_require=dict(dev=[]))"}, "--editable '.[dev]'"),
    "variable": ({"setup.py": "e = {}\ne['test'] = e['a']\nsetup(extras_require=e)"}, "--editable '.[test]'"),
    "function": ({"setup.py": "def f():\n return {'test': f}\nsetup(extras_require=f())"}, "--editable '.[test]'"),
    "extension": (
        {
            "setup.py": "from torch.utils import cpp_extension",
            "pyproject.toml": "[build-system]\nrequires = ['ninja', 'torch>=2']",
        },
        "ninja && --no-build-isolation --editable .",
    ),
    "pinned extension": (
        {"setup.py": "import torch", "pyproject.toml": "project.dependencies = ['torch==2', 'torchao']"}
        | {"requirements.txt": ""},
        "setuptools wheel torch==2 && --no-build-isolation --requirement requirements.txt"
        " && --no-build-isolation --editable .",
    ),
    "unreadable": ({"setup.py": "print 'old'", "setup.cfg": "no section"}, "--editable ."),
    "wrong types": ({"pyproject.toml": "project = 1\ndependency-groups = ['test']\ntool.uv = 2"}, "--editable ."),
    "nothing": ({"pyproject.toml": "[tool.ruff]"}, 'echo "Nothing to install"'),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet", "--template=", "--initial-branch=trunk")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def init(*arguments):
    """Returns the output as one line."""
    done = CliRunner().invoke(app, ["init", *arguments])
    assert done.exit_code == 0, done.exception
    return " ".join(done.output.split())


@pytest.mark.parametrize(("files", "command"), INSTALLS.values(), ids=INSTALLS)
def test_the_install_command_takes_the_dependencies_of_the_tests(tmp_path, files, command):
    write(tmp_path, files)
    assert guess_install(tmp_path).command.replace("python -m pip install --quiet ", "") == command


def test_it_prints_its_guesses_and_then_the_steps_in_order(root):
    write(root, {"pyproject.toml": EXTRAS + "test = []"})
    output = init("--target", "cpu", "--target", "a100", *PINNED)
    expected = [
        "cpu: device cpu, mode strict, on [ubuntu-latest] (hosted)",
        "a100: device cuda, mode strict, on [self-hosted, a100] (not hosted",
        "Default branch: trunk",
        f"torch{SUPPORTED_TORCH}",
        "--editable '.[test]' Test dependencies: the extra `test`",
        "only private repositories of the same owner",
        "start runners for a100.",
        "Commit these files to trunk",
        "Open a pull request",
        'Only then require "tolbot/accuracy"',
        'Never require "tolbot/accuracy (trunk)"',
        "720 minutes",
    ]
    assert re.search(".*".join(map(re.escape, expected)), output), output


def test_a_file_that_cannot_be_parsed_is_named(root):
    write(root, {"setup.py": "print 'old'", "setup.cfg": "[options.extras_require]\rtest =\r  scipy\r"})
    assert "the extra `test` setup.py can't be parsed" in init(*PINNED)


def test_an_update_keeps_the_install_command_and_shows_the_guess(root):
    init(*PINNED)
    write(root, {"pyproject.toml": (root / "pyproject.toml").read_text() + "[dependency-groups]\ntest = []"})
    output = init("--update", *PINNED)
    assert re.search(r'command: echo "Nothing to install" That command was kept.* --group test', output)
    assert "Open a pull request" not in output
    workflow = root / ".github/workflows/accuracy.yml"
    workflow.write_text(workflow.read_text(), newline="\r\n")
    assert "Install command" in init("--update", *PINNED)
    workflow.write_text("mine")
    assert "Install command" not in init("--update", *PINNED)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"src/k.py": "try:\n    import triton.language as tl\n"}, True),
        ({"test_k.py": "triton = pytest.importorskip('triton')\n"}, True),
        ({"k.py": "import tritonclient\n", "env/lib/site-packages/torch/k.py": "import triton\n"}, False),
    ],
)
def test_triton_is_installed_where_the_project_imports_it(root, files, wanted):
    write(root, files)
    assert (f"triton{SUPPORTED_TRITON}" in init(*PINNED)) == wanted
    assert (f'"triton{SUPPORTED_TRITON}"' in (root / ".github/workflows/accuracy.yml").read_text()) == wanted


def test_a_device_is_taken_only_from_a_known_name(root):
    nvidia = "a10g a100-80gb a800 b200 gb10 gb200 gh200 h20 H100x8 l4 l40s t4 t10 t550 v100 rtx4090 gpu cuda-12"
    assert {implied_device_and_mode(name)[0] for name in nvidia.split()} == {"cuda"}
    others = "b580 b570 b60 a770 a380 a310 xpu mps m4 v5e t3 h1"
    assert {implied_device_and_mode(name)[0] for name in others.split()} == {"auto"}
    assert re.search("Set `device` for b580.* doesn't run on Intel's", init("--target", "b580", *PINNED))
    assert load_settings(root).targets["b580"].device == "auto"


def test_a_clone_tells_whether_its_commit_was_pushed(root, tmp_path_factory, monkeypatch):
    clone, info = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("info")
    monkeypatch.setattr(source.metadata, "distribution", lambda name: metadata.PathDistribution(info))
    (info / "direct_url.json").write_text(json.dumps({"url": clone.as_uri(), "dir_info": {}}))
    git(clone, "init", "--quiet", "--template=")
    git(clone, "remote", "add", "origin", "git@github.com:acme/tolbot.git")
    git(clone, "remote", "add", "fork", "https://github.com/Me/tolbot")
    for remote in ("origin", "fork"):
        git(clone, "commit", "--quiet", "--allow-empty", "--message", remote)
        git(clone, "update-ref", f"refs/remotes/{remote}/main", "HEAD")
    assert "1. Push tolbot's commit" in init()
    assert "tolbot's commit" not in init("--update", "--repository", "me/tolbot")
    assert "1. Check that tolbot's commit" in init("--update", "--repository", "other/tolbot")
    assert "1. Check that tolbot's commit" in init("--update", *PINNED)

    from_git = {"url": "https://github.com/acme/tolbot.git", "vcs_info": {"commit_id": SHA}}
    (info / "direct_url.json").write_text(json.dumps(from_git))
    assert "tolbot's commit" not in init("--update", *PINNED)
    assert "without credentials" in init("--update", "--repository", "https://git.example/tolbot")
