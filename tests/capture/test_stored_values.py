"""Which operands count as stored, through a real run, and what the results hold of them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support.samples import by_name, names_in, project_of

SAMPLE = Path(__file__).parent / "samples" / "stored.py"
FILES = {
    "golden_helpers.py": "IMPORTED = [1.25, 2.5]",
    "library.py": "import torch\ndef constant(): return torch.tensor([1.25, 2.5])",
    "conftest.py": """
        import pytest, sys
        sys.modules["apex"] = None
        @pytest.fixture
        def from_conftest(): yield (1.25, 2.5)
    """,
    "testing_data/__init__.py": "from . import bert",
    "testing_data/bert.py": "LOGITS = [1.25, 2.5]",
    "pyproject.toml": '[tool.tolbot]\nhelpers = ["testing_data"]',
    "cases.json": '{"input": [1.0, 2.0], "output": [1.25, 2.5]}',
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = project_of(tmp_path_factory.mktemp("stored"), SAMPLE, FILES)
    torch.save(torch.tensor([1.25, 2.5]), project.root / "golden.pt")
    torch.save(torch.full((1_000_000,), 0.1), project.root / "large.pt")
    np.save(project.root / "golden.npy", [1.25, 2.5])
    np.savez(project.root / "golden.npz", out=[1.25, 2.5])
    np.save(project.root / "long.npy", np.arange(300.0))
    with open(project.root / "two.npy", "wb") as stream:
        np.save(stream, 1.25), np.save(stream, 2.5)
    return project


@pytest.fixture(scope="module")
def stored(project):
    done, results = project.run()
    assert done.returncode == 0, done.stdout
    return {name.removesuffix("[]"): test.checks[-1].stored for name, test in by_name(results).items()}


@pytest.mark.parametrize("name", names_in(SAMPLE, "test_stored"))
def test_a_stored_operand_is_summarised(stored, name):
    assert stored[name].sample == ([1.25] if "number" in name or "attribute" in name else [1.25, 2.5])


@pytest.mark.parametrize("name", names_in(SAMPLE, "test_computed"))
def test_a_computed_operand_is_not(stored, name):
    assert stored[name] is None


def test_every_call_of_a_loop_counts(stored):
    assert (stored["test_long_loop"].count, stored["test_long_loop"].largest) == (300, 299)


def test_results_stay_small(project, stored):
    assert stored["test_large_file"].count == 1_000_000
    [line] = [line for line in (project.root / "results.json").read_text().splitlines() if "test_large_file" in line]
    assert len(line) < 3000
