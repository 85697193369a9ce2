"""One suite that uses every comparator, run once under `tolbot run` and once under plain pytest."""

import shutil
from pathlib import Path

import pytest

from support.project import Project


@pytest.fixture(scope="session")
def make_project(tmp_path_factory):
    def make():
        root = tmp_path_factory.mktemp("comparators")
        for source in (samples := Path(__file__).parent / "suite").rglob("*.txt"):
            target = root / source.relative_to(samples).with_suffix("")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
        return Project(root)

    return make


@pytest.fixture(scope="session")
def project(make_project):
    return make_project()


@pytest.fixture(scope="session")
def plain(project):
    """Runs first, so that pytest's cache of rewritten modules is there when tolbot starts."""
    return project.pytest("--tolbot-seed=0", "--tb=short", "-rA")


@pytest.fixture(scope="session")
def tests(project, plain):
    results = project.run("--no-diagnose", "--", "--tb=short", "-rA")[1]
    return {test.id.rpartition("::")[2]: test for test in results.tests}


@pytest.fixture(scope="session")
def findings(project, tests):
    return {finding["test"].rpartition("::")[2]: finding for finding in project.report()["findings"]}
