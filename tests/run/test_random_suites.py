"""If plain pytest fails, a complete set of results doesn't pass: before the suggestions are applied, and after."""

import os
import re

import pytest

from support.project import Project
from support.random_suites import random_suite


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_SUITES", 2))))
def test_what_fails_under_pytest_never_passes(tmp_path, seed):
    suite = random_suite(seed)
    project, outs = Project(tmp_path, suite.files), []
    for args, addopts in suite.selections:
        for shard in range(1, suite.shards + 1):
            outs.append(f"{len(outs)}.json")
            part = f"{shard}/{suite.shards}"
            project.run("--shard", part, "--", *args, out=outs[-1], env={"PYTEST_ADDOPTS": addopts})
    assert project.report(*outs)["verdict"] != "pass", suite

    project.tolbot("apply", *outs)
    plain, report = project.pytest("--tolbot-seed=0", "--tb=no", env={"SURVIVE": "1"}), project.report(*outs)
    assert plain.returncode != 0, suite
    assert report["verdict"] != "pass", suite
    blamed = {finding["test"] for finding in report["findings"] if finding["blocking"]}
    if seed % 2 == 0 and None not in blamed:
        failed = set(re.findall(r"^(?:SUBFAILED.*?|FAILED|ERROR) (test_\w\.py\S*)", plain.stdout, re.MULTILINE))
        assert len(failed) >= len(suite.faults), plain.stdout
        assert failed <= blamed, suite
