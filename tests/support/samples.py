"""Sample suites: files of tests that the real tests run tolbot on."""

import importlib.util
import re
from pathlib import Path

from support.project import Project

# Sample cases that only replays, other inputs or the judge decide. The shadow alone decides the rest.
NEEDS_A_RUN = re.compile(
    r"test_(nondeterministic|nonfinite|exact|error)__|other_inputs|other_bits|rare_bug|golden_file"
)


def load_module(path):
    """Imports a file under no name, so that its bounds can be rewritten."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def project_of(root, sample, files=None):
    return Project(root, {"test_sample.py": Path(sample).read_text(), **(files or {})})


def names_in(sample, prefix="test_"):
    return re.findall(rf"^\s*def ({prefix}\w*)", Path(sample).read_text(), re.MULTILINE)


def by_name(results):
    return {test.id.rpartition("::")[2]: test for test in results.tests}


def findings_by_name(report):
    found = {}
    for finding in report["findings"]:
        found.setdefault((finding["test"] or "").rpartition("::")[2], []).append(finding)
    return found
