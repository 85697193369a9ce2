"""`tolbot run --against` on projects as they are laid out, installed and changed."""

import json
import shutil

import pytest
import torch

from support.project import Project
from support.samples import findings_by_name
from support.versions import TwoVersions, first_suspect

LIBRARY = """
    from pathlib import Path


    def scaled(x):
    -    return x.sin() * 1.5
    +    return x.sin() * 1.6  # <- scaled


    def rewritten(x):
    -    return (x.bfloat16() / 3).sum(0)
    +    return (x.bfloat16().sum(0) / 3)  # <- rewritten


    def configured(x):
        override = Path(__file__).with_name("scale.txt")
        return x.sin() * (float(override.read_text()) if override.exists() else 1.5)


    def summed(x):
    -    return x.exp().sum(0)
    +    return x.exp().half().sum(0).float()  # <- summed
    +
    +
    +def brand_new(x):
    +    return x * 2
"""
TESTS = """
    import math

    import numpy as np
    import pytest
    import torch
    from torch.testing import assert_close

    from pkg import ops

    -ATOL = 1e-2
    +ATOL = 1e-1


    def inputs():
        return torch.linspace(-1, 1, 64).view(8, 8)


    +def test_the_base_lacks_it():
    +    x = inputs()
    +    assert_close(ops.scaled(x), x.sin() * 1.5)
    +
    +
    def test_changed():
    -    x = inputs()
    +    x = inputs()[:5] * 2
        assert_close(ops.scaled(x), x.sin() * 1.5)


    def test_changed_with_a_refactor():
    -    x = inputs()
    +    x = inputs().exp()
    -    assert_close(ops.rewritten(x).float(), x.sum(0) / 3, atol=0.1, rtol=0)
    +    assert_close(ops.rewritten(x).float(), x.sum(0) / 3, atol=1e-5, rtol=0)


    +def test_a_new_function():
    +    assert_close(ops.brand_new(inputs()), inputs())
    +
    +
    +def test_only_new_code():
    +    x = torch.rand(8)
    +    assert_close(x.half().float(), x * 1.1)
    +
    +
    def test_a_bound():
        assert abs(ops.scaled(inputs())[-1, -1].item() - 1.2622) < 1e-3


    def test_computed_in_numpy():
        assert ops.scaled(inputs()).numpy().std() == pytest.approx(inputs().sin().std(correction=0).item() * 1.5)


    def test_a_bound_in_numpy():
        got = ops.scaled(inputs()).numpy()
        assert abs(got - (inputs().sin() * 1.5).numpy()).max() < 1e-3


    def test_computed_in_python():
        assert math.exp(ops.scaled(inputs())[-1, -1].item()) == pytest.approx(3.5332, abs=1e-3)


    def test_a_refactor_behind_numpy():
        assert ops.rewritten(inputs().exp()).float().numpy().std() == pytest.approx(BASE_STD)


    def test_a_wider_constant():
        x = inputs().exp()
        assert_close(ops.rewritten(x).float(), x.sum(0) / 3, atol=ATOL, rtol=1e-2)


    def test_the_second_of_two_terms():
        x = inputs()
        want = x.sin() * 1.5
        assert (x.sin() * 3 / 2 - want).abs().max() + (ops.scaled(x) - want).abs().max() < 1e-3


    def test_a_new_data_file():
        assert_close(ops.configured(inputs()), inputs().sin() * 1.5)


    +def test_a_new_golden_file():
    +    assert_close(ops.rewritten(inputs().exp()).float(), torch.tensor(np.loadtxt("golden.txt")).float())
    +
    +
    def test_loosened():
    -    assert_close(ops.scaled(inputs()), inputs().sin() * 1.5)
    +    assert_close(ops.scaled(inputs()), inputs().sin() * 1.5, atol=0.2, rtol=0)


    def test_bitwise():
        x = inputs().exp()
        assert torch.equal(ops.rewritten(x), (x.bfloat16() / 3).sum(0))


    def test_drifts():
        x = torch.rand(8, 64)
        assert_close(ops.summed(x), x.double().exp().sum(0).float(), atol=0.1, rtol=0)


    def test_pasted_bug():
    -    expected = torch.tensor([-1.2622, -1.2358, -1.2082])
    +    expected = torch.tensor([-1.3464, -1.3182, -1.2888])
        assert_close(ops.scaled(inputs())[0, :3], expected, atol=1e-3, rtol=0)


    def test_pasted_rounding():
    -    expected = BASE_VALUES
    +    expected = HEAD_VALUES
        assert ops.rewritten(inputs().exp()).tolist() == pytest.approx(expected, abs=1e-4)


    def test_pasted_for_other_inputs():
    -    assert ops.rewritten(torch.full((3, 1), 1.0)).item() == pytest.approx(1.0, abs=0.02)
    +    assert ops.rewritten(torch.full((3, 1), 2.0)).item() == pytest.approx(2.0, abs=0.02)


    def test_passes():
        assert_close(ops.scaled(inputs()) * 0, torch.zeros(8, 8))
"""
OWN_KERNEL = """
    import torch

    -GAIN = 1.01
    +GAIN = 1.011  # <- own_constant


    def loop(x):
        return x * GAIN


    def kernel(x):
    -    y = x.tanh() * 2
    +    y = 2 * torch.tanh(x)
    -    return y + 0.5
    +    return y + 0.6  # <- own_kernel


    def test_own_constant():
        x = torch.rand(8)
        torch.testing.assert_close(loop(x), x * 1.01)


    def with_a_table(x):
    -    return x * torch.arange(1, 5)
    +    return x * torch.arange(2, 6)  # <- own_table


    def test_own_table():
        torch.testing.assert_close(with_a_table(torch.ones(4)), torch.tensor([1.0, 2.0, 3.0, 4.0]))


    SETTINGS = {}
    -SETTINGS["scale"] = 1.5
    +SETTINGS["scale"] = 1.6  # <- own_setting


    def test_own_setting():
        x = torch.rand(8)
        torch.testing.assert_close(x * SETTINGS["scale"], x * 1.5)


    def steps():
        return torch.arange(3) / 2


    def test_own_body():
        x = steps()
    -    y = x.exp() * 2
    +    y = x.exp() * 2.1  # <- own_body
        torch.testing.assert_close(y, torch.tensor([2.0, 3.2974, 5.4366]), atol=1e-3, rtol=0)


    +def test_own_kernel():
    +    x = torch.rand(8)
    +    torch.testing.assert_close(kernel(x), x.tanh() * 2 + 0.5)
"""
OTHER_INPUTS = """
    import torch

    from pkg import ops
    +from pkg.ops import brand_new

    -ROWS = 8
    +ROWS = 9


    def test_other_inputs_and_a_bug():
        x = torch.rand(ROWS, 4)
        torch.testing.assert_close(ops.scaled(x), x.sin() * 1.5)


    def test_other_inputs_and_a_refactor():
        x = torch.rand(ROWS, 4)
        torch.testing.assert_close(ops.rewritten(x).float(), x.sum(0) / 3, atol=0.1 if ROWS == 8 else 1e-5, rtol=0)
"""


def pasted_values():
    x = torch.linspace(-1, 1, 64).view(8, 8).exp().bfloat16()
    return (x / 3).sum(0).tolist(), (x.sum(0) / 3).tolist()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A `src` layout, on the path as an editable install puts it, with the change left uncommitted."""
    before, after = pasted_values()
    files = {
        "src/pkg/__init__.py": "",
        "src/pkg/ops.py": LIBRARY,
        "src/pkg/scale.txt": "+1.6",
        "golden.txt": f"+{' '.join(map(str, before))}",
        "tests/test_ops.py": TESTS.replace("BASE_VALUES", str(before))
        .replace("HEAD_VALUES", str(after))
        .replace("BASE_STD", str(torch.tensor(before).std(correction=0).item())),
        "tests/test_own_kernel.py": OWN_KERNEL,
        "tests/test_other_inputs.py": OTHER_INPUTS,
    }
    project = TwoVersions(tmp_path_factory.mktemp("project"), files)
    env = {"PYTHONPATH": str(project.root / "src")}
    assert project.run(out="base.json", env=env)[0].returncode == 0
    project.change().git("add", "golden.txt")
    project.before = checkout_of(project)
    project.run("--base", "base.json", "--against", "main", "--", str(project.root / "tests"), env=env)
    return project


def checkout_of(project):
    files = (path for path in project.root.rglob("*") if path.is_file() and "cache" not in str(path))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files if not path.name.startswith("results")}


@pytest.fixture(scope="module")
def findings(project):
    return findings_by_name(project.report("results.json", "--base", "base.json"))


def test_the_checkout_and_its_index_are_left_untouched(project):
    assert checkout_of(project) == project.before


@pytest.mark.parametrize(
    ("test", "mark"),
    [
        ("test_the_base_lacks_it", "scaled"),
        ("test_changed", "scaled"),
        ("test_a_bound", "scaled"),
        ("test_a_bound_in_numpy", "scaled"),
        ("test_computed_in_numpy", "scaled"),
        ("test_computed_in_python", "scaled"),
        ("test_loosened", "scaled"),
        ("test_pasted_bug", "scaled"),
        ("test_other_inputs_and_a_bug", "scaled"),
        ("test_own_constant", "own_constant"),
        ("test_own_kernel", "own_kernel"),
        ("test_own_body", "own_body"),
        ("test_own_table", "own_table"),
        ("test_own_setting", "own_setting"),
        ("test_the_second_of_two_terms", "scaled"),
    ],
)
def test_the_line_is_named(project, findings, test, mark):
    for finding in findings[test]:
        assert finding["against"] == {"commit": project.base, "same_math": False}, finding["message"]
        assert first_suspect(finding) == project.place(mark)


@pytest.mark.parametrize(
    "test",
    [
        "test_changed_with_a_refactor",
        "test_a_wider_constant",
        "test_a_new_golden_file",
        "test_other_inputs_and_a_refactor",
    ],
)
def test_a_test_that_changed_runs_as_it_is_now(findings, test):
    assert {finding["against"]["same_math"] for finding in findings[test]} == {True}


@pytest.mark.parametrize(
    ("test", "why"),
    [
        ("test_a_new_function", "has no attribute 'brand_new'"),
        ("test_a_refactor_behind_numpy", "no more than rounding"),
        ("test_only_new_code", "none of the base's code computes"),
    ],
)
def test_what_the_base_cannot_run_is_unknown(findings, test, why):
    finding = findings[test][0]
    assert finding["against"]["same_math"] is None
    assert not any(suspect["text"].startswith("The change at") for suspect in finding["suspects"] or ())
    assert why in finding["message"]


def test_the_base_lacks_the_change_s_new_data(findings):
    assert findings["test_a_new_data_file"][0]["against"]["same_math"] is False


def test_a_bitwise_check_names_the_line_that_rounds_differently(project, findings):
    [finding] = findings["test_bitwise"]
    assert (finding["against"]["same_math"], first_suspect(finding)) == (True, project.place("rewritten"))
    assert finding["suspects"][0]["evidence"] == "changed-rounding"


def test_drift_names_the_line_that_lost_precision(project, findings):
    [finding] = findings["test_drifts"]
    assert (finding["cause"], finding["against"]["same_math"]) == ("drift", True)
    assert first_suspect(finding) == project.place("summed")


@pytest.mark.parametrize(
    ("test", "because"),
    [
        ("test_pasted_bug", "logic"),
        ("test_pasted_rounding", "rounding"),
        ("test_pasted_for_other_inputs", "unverified"),
    ],
)
def test_moved_expected_values_say_what_they_cover(findings, test, because):
    [finding] = findings[test]
    assert (finding["cause"], finding["reasons"], finding["because"]) == ("loosened", ["expected-changed"], because)
    assert finding["blocking"]


def test_a_passing_test_is_not_replayed(project):
    tests = json.loads((project.root / "results.json").read_text())["tests"]
    [passing] = [test for test in tests if test["id"].endswith("test_passes")]
    assert "against" not in passing["checks"][0]


SMALL = {
    "src/pkg/__init__.py": "",
    "src/pkg/ops.py": LIBRARY,
    "tests/test_a.py": """
        import torch
        from pkg import ops

        def test_a():
            x = torch.rand(4)
            torch.testing.assert_close(ops.scaled(x), x.sin() * 1.5)
    """,
}


def only_finding(project, **options):
    project.run("--against", project.base, **options)
    [finding] = project.report()["findings"]
    return finding


def test_an_installed_copy_of_a_shallow_checkout(tmp_path):
    origin = TwoVersions(tmp_path / "origin", SMALL)
    origin.change().commit()
    origin.git("clone", "-q", "--depth=2", f"file://{origin.root}", str(tmp_path / "clone"))
    shutil.copytree(origin.root / "src", tmp_path / "site-packages")
    origin.root = tmp_path / "clone"
    finding = only_finding(origin, env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert first_suspect(finding) == origin.place("scaled")


def test_an_editable_install_under_another_name(tmp_path):
    """As setuptools' finder does it, for `package-dir = {pkg = "impl"}`."""
    package = str(tmp_path / "project" / "impl" / "__init__.py")
    finder = f"""
        import sys
        from importlib.util import spec_from_file_location

        class Finder:
            def find_spec(name, path=None, target=None):
                return spec_from_file_location(name, {package!r}) if name == "pkg" else None

        sys.meta_path.append(Finder)
    """
    Project(tmp_path / "site", {"sitecustomize.py": finder, "pkg-1.dist-info/top_level.txt": "pkg"})
    files = {name.replace("src/pkg", "impl"): text for name, text in SMALL.items()}
    project = TwoVersions(tmp_path / "project", files).change()
    assert first_suspect(only_finding(project, env={"PYTHONPATH": str(tmp_path / "site")})) == project.place("scaled")


def test_a_changed_data_file_outside_an_editable_package(tmp_path):
    library = """
        from pathlib import Path

        def scaled(x):
            return x.sin() * float((Path(__file__).parents[2] / "scale.txt").read_text())
    """
    project = TwoVersions(tmp_path, {**SMALL, "src/pkg/ops.py": library, "scale.txt": "-1.5\n+1.6"}).change()
    finding = only_finding(project, env={"PYTHONPATH": str(tmp_path / "src")})
    assert finding["against"]["same_math"] is False and "src/pkg/ops.py:4" in finding["message"]
    assert "also edits scale.txt" in finding["message"]


def test_the_change_is_never_compared_with_itself(tmp_path):
    conftest = f"import sys; sys.path.insert(0, {str(tmp_path / 'src')!r})"
    finding = only_finding(TwoVersions(tmp_path, {**SMALL, "tests/conftest.py": conftest}).change())
    assert finding["against"]["same_math"] is None
    assert "imports the change's src/pkg/ops.py" in finding["message"]


def test_a_changed_extension_cannot_be_compared(tmp_path):
    project = TwoVersions(tmp_path, {**SMALL, "csrc/add.cu": "-int n = 1;\n+int n = 2;"}).change()
    finding = only_finding(project, env={"PYTHONPATH": "src"})
    assert (finding["cause"], finding["against"]["same_math"]) == ("logic", None)
    assert "csrc/add.cu has changed" in finding["message"]


@pytest.mark.parametrize("name", ["no-such-branch", "--output=x", "", "HEAD:tests"])
def test_an_unknown_commit_is_refused_before_the_run(tmp_path, name):
    done = TwoVersions(tmp_path, SMALL).tolbot("run", f"--against={name}")
    assert done.returncode == 2
    assert f"--against {name}: is not a commit" in done.stderr and "fetch it" in done.stderr
    assert not list(tmp_path.glob("*.json"))
