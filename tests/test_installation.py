"""tolbot as a user installs it: from a wheel or a git URL, outside the checkout, with and without torch.

Nothing is downloaded. Each environment links to this one's copies of the declared dependencies, and to no others.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import builders
from support.conversation import Conversation, on_a100, permissions
from support.fake_github.server import serving
from support.project import REPOSITORY, Project
from tolbot.model.results_file import save_results

PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
# `init` writes this into the workflows. Nothing fetches it.
ORIGIN = "https://git.invalid/acme/tolbot"
SUITE = """
    import pytest, torch

    def test_rounding():
        a = torch.randn(32, 32).bfloat16()
        torch.testing.assert_close((a @ a).double(), a.double() @ a.double(), atol=1e-4, rtol=0)

    def test_other_comparators():
        x = torch.ones(2)
        assert torch.allclose(x, x) and torch.equal(x, x)
        assert (x - x).abs().max() < 1e-3
        assert x[0].item() == pytest.approx(1.0)
"""


def call(*command, cwd=None, env=None, code=0):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "PYTHON", "GITHUB_", "TOLBOT_"))}
    environment = {k: v for k, v in {**inherited, "OMP_NUM_THREADS": "1", **(env or {})}.items() if v is not None}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode, "Traceback (most" in output) == (code, False), output
    return output


def link(requirements, folder):
    pending, seen = [Requirement(text) for text in requirements], set()
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name, frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        package = distribution(wanted.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))
        for need in map(Requirement, package.requires or []):
            if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                pending.append(need)


def install(source, folder, *also):
    """Returns the new environment's programs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    link([*PYPROJECT["project"]["dependencies"], *also], packages)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    call(*pip, "install", "--no-index", "--no-build-isolation", "--no-compile", source)
    return folder / "bin"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    root = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPOSITORY / "bot", root / "bot", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, root)
    git = ["git", "-C", root, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in ["init"], ["add", "."], ["commit", "-m", "start"], ["remote", "add", "origin", ORIGIN]:
        call(*git, *step)
    return root


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=clone)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def without_torch(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("without-torch"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_with_torch_and_without_numpy(source, clone, wheel, tmp_path):
    if source == "git":
        programs = install(f"git+{clone.as_uri()}", tmp_path / "venv", "torch", *PYPROJECT["build-system"]["requires"])
    else:
        programs = install(wheel, tmp_path / "venv", "torch")
    root = Project(tmp_path / "project", {"test_a.py": SUITE}).root
    call("git", "init", root)
    call(programs / "python", "-c", "import importlib.util as u; assert not u.find_spec('numpy')")

    said = call(programs / "tolbot", "init", cwd=root)
    pin = call("git", "-C", clone, "rev-parse", "HEAD").strip() if source == "git" else "TOLBOT_SOURCE"
    assert pin in said and pin in (root / ".github/workflows/accuracy.yml").read_text()

    call(programs / "tolbot", "run", "--device", "cpu", cwd=root, code=1)
    tests = json.loads((root / "tolbot-results.json").read_text())["tests"]
    assert [(test["outcome"], len(test["checks"])) for test in tests] == [("failed", 1), ("passed", 4)]
    call(programs / "tolbot", "apply", "tolbot-results.json", cwd=root)
    assert "2 passed" in call(programs / "python", "-m", "pytest", cwd=root)


def test_judging_needs_no_torch(without_torch, tmp_path):
    tolbot, root = without_torch / "tolbot", Project(tmp_path).root
    save_results(root / "results.json", on_a100(builders.failing()))
    for format in ("text", "json", "markdown", "html"):
        assert "rounding" in call(tolbot, "check", "results.json", "--format", format, cwd=root, code=1)
    call(tolbot, "apply", "results.json", cwd=root)
    assert len(json.loads((root / "tolerances.json").read_text())["entries"]) == 1
    assert '"verdict": "pass"' in call(tolbot, "audit", "results.json", "--format", "json", cwd=root)
    log = REPOSITORY / "tests/triage/samples/numpy1-a100.log"
    assert json.loads(call(tolbot, "triage", log, "--format", "json", cwd=root, code=1))["findings"]


def test_reporting_to_github_needs_no_torch(without_torch, tmp_path):
    with serving(tmp_path) as hub:
        bot = Conversation(hub, tmp_path)
        bot.install(on_a100())
        pull = bot.open()
        bot.finish(hub.run_of(pull), on_a100(builders.failing()))
        env = bot.environment({}, permissions("accuracy-report", "report"))
        call(without_torch / "tolbot", "github", "report", "--pr", pull.number, cwd=tmp_path, env=env)
        assert "/approve-tolerances" in bot.comment(pull)


@pytest.mark.parametrize("command", ["run", "doctor"])
def test_measuring_says_what_to_install(without_torch, tmp_path, command):
    assert "pip install torch" in call(without_torch / "tolbot", command, cwd=Project(tmp_path).root, code=3)


def test_plain_pytest_works_without_torch(without_torch, tmp_path):
    project, command = (
        Project(tmp_path, {"test_a.py": "def test_a(): pass"}),
        [without_torch / "python", "-m", "pytest"],
    )
    assert "tolbot-" in call(*command, cwd=tmp_path)
    project.entries({"test": "*", "atol": 1, "rtol": 0})
    assert "not in force, since PyTorch is not installed" in call(*command, cwd=tmp_path)
    assert "pip install torch" in call(*command, "--tolbot-seed=1", cwd=tmp_path, code=4)
