"""The measuring job's own install commands, run by pip in a new environment.

Two folders of empty wheels stand in for PyPI and for PyTorch's CPU index.
"""

import json
import os
import subprocess
import venv
import zipfile
from importlib import metadata

import pytest
import yaml
from typer.testing import CliRunner

from tolbot.cli.app import app
from tolbot.github import jobs
from tolbot.github.init.workflows import CPU_INDEX
from tolbot.model.settings import load_settings

# Each torch with the torchvision that needs it. tolbot supports all but the last.
RELEASES = {"2.10.0": "0.25.0", "2.13.0": "0.28.0", "9.0.0": "9.0.0"}
PYPROJECT = """\
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "kernels"
version = "1"
dependencies = {dependencies}
optional-dependencies.test = ["scipy"]
"""
BACKEND = """\
import os, shutil
def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy("kernels-1-py3-none-any.whl", folder))
"""


def wheel(folder, name, version, *lines):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        archive.writestr(f"{info}/METADATA", "\n".join([*head, *lines]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    for index, suffix in (("pypi", ""), ("cpu", "+cpu")):
        for torch, vision in RELEASES.items():
            wheel(folder / index / "torch", "torch", torch + suffix)
            wheel(folder / index / "torchvision", "torchvision", vision + suffix, f"Requires-Dist: torch=={torch}")
    for name in ("numpy", "scipy"):
        wheel(folder / "pypi" / name, name, "1")
    for package in folder.glob("*/*"):
        links = [f'<a href="{path.as_uri()}">{path.name}</a>' for path in package.iterdir()]
        (package / "index.html").write_text("\n".join(["<!DOCTYPE html>", *links]))
    (folder / "tools").mkdir()
    (folder / "tools" / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    return folder


def measuring_steps(root, *options):
    done = CliRunner().invoke(app, ["init", "--repository", "acme/tolbot", "--commit", "1" * 40, *options])
    assert done.exit_code == 0
    return yaml.safe_load((root / ".github/workflows/accuracy.yml").read_text())["jobs"]["measure"]["steps"]


def applies(step, matrix):
    """Evaluates a step's condition, which is a conjunction of the matrix's values and comparisons with them."""
    terms = [term.removeprefix("matrix.").split(" == ") for term in step.get("if", "").split(" && ") if term]
    return all(repr(matrix[name]) == value[0] if value else matrix[name] for name, *value in terms)


@pytest.mark.parametrize(
    ("target", "dependencies", "expected"),
    [
        ('device = "cpu"', ["torchvision"], {"torch": "2.13.0+cpu", "torchvision": "0.28.0+cpu"}),
        ('device = "cpu"', ["torch>=9"], {"torch": "9.0.0+cpu"}),
        ('device = "cuda"\nruns-on = ["t4"]\nhosted = true', ["torch==2.10.0"], {"torch": "2.10.0"}),
    ],
    ids=["no pin", "a newer pin", "an older pin on a hosted gpu"],
)
def test_a_hosted_runner_gets_a_supported_torch_and_the_test_extra(
    machine, tmp_path, monkeypatch, target, dependencies, expected
):
    monkeypatch.chdir(tmp_path)
    project = PYPROJECT.format(dependencies=json.dumps(dependencies))
    (tmp_path / "pyproject.toml").write_text(f"{project}[tool.tolbot.targets.one]\n{target}\n")
    (tmp_path / "backend.py").write_text(BACKEND)
    requires = [f"Requires-Dist: {text}" for text in (*dependencies, "scipy; extra == 'test'")]
    wheel(tmp_path, "kernels", "1", "Provides-Extra: test", *requires)
    steps = measuring_steps(tmp_path)
    (matrix,) = json.loads(jobs.plan(load_settings(tmp_path)))

    venv.create(tmp_path / "venv", symlinks=True)
    (exported := tmp_path / "exported").touch()
    environment = {
        "PATH": f"{tmp_path / 'venv/bin'}:{os.defpath}",
        "PYTHONPATH": str(machine / "tools"),
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_ENV": str(exported),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": (machine / "pypi").as_uri(),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_CACHE_DIR": "1",
    }
    for step in steps[: [step.get("name") for step in steps].index("Install tolbot")]:
        if "run" in step and applies(step, matrix):
            environment |= dict(line.split("=", 1) for line in exported.read_text().splitlines())
            script = step["run"].replace(CPU_INDEX, (machine / "cpu").as_uri())
            subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment | step.get("env", {}), check=True)
    found = metadata.distributions(path=[str(path) for path in tmp_path.glob("venv/lib/*/site-packages")])
    assert {one.name: one.version for one in found} == {"kernels": "1", "numpy": "1", "scipy": "1"} | expected


def test_an_install_that_fails_without_a_conflict_is_not_repeated_without_the_cap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torch-cap.txt").touch()
    steps = measuring_steps(tmp_path, "--install", "echo 'error: #1 $timed out' >&2; exit 7")
    (step,) = (step for step in steps if "INSTALL" in step.get("env", {}))
    environment = {"PATH": os.defpath, "RUNNER_TEMP": str(tmp_path), **step["env"]}
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (7, b"error: #1 $timed out\n")
