"""Real runs on the test device. Each sample's name gives its right result."""

import json
import re
from pathlib import Path

import pytest

from support.device import DeviceProject, needs_the_device
from support.project import REPOSITORY
from support.samples import by_name, findings_by_name, names_in

pytestmark = needs_the_device
SAMPLES = Path(__file__).parent / "samples"


class Run:
    def __init__(self, project, *args):
        self.project = project
        self.results = project.run(*args)[1]
        self.tests, self.findings = by_name(self.results), findings_by_name(project.report())

    def finding(self, name):
        """An error that only a replay reaches, past the failing check, is a finding of its own."""
        (finding,) = [one for one in self.findings[name] if not one["message"].startswith("Past its failing checks")]
        return finding

    def assert_as_named(self, name):
        cause = name.removeprefix("test_").partition("__")[0]
        if cause == "passes":
            assert (self.tests[name].outcome, self.findings.get(name)) == ("passed", None)
            return
        finding = self.finding(name)
        assert finding["cause"] == cause, finding["message"]
        assert bool(finding["suggestion"]) == (cause in ("rounding", "reference")), finding["message"]

    def scope(self, name):
        suggestion = self.finding(name)["suggestion"]
        return suggestion["device"], suggestion["mode"]


def files(*samples):
    return {f"test_{index}_{name}.py": (SAMPLES / f"{name}.py").read_text() for index, name in enumerate(samples)}


def cases(*samples):
    return pytest.mark.parametrize("name", [name for sample in samples for name in names_in(SAMPLES / f"{sample}.py")])


def passing(done):
    return set(re.findall(r"^PASSED .*::(\w+)", done.stdout, re.MULTILINE))


# Its folder comes last, since a test that forks must be the first to use the device.
DEMO = {f"the_demo/{path.name}": path.read_text() for path in (REPOSITORY / "examples").rglob("*.py")}
DEMO["the_demo/conftest.py"] = """
    import pytest, torch

    @pytest.fixture(autouse=True)
    def on_the_device():
        with torch.device("npu"):
            yield
"""
STRICT = "strict", "cuda_operators", "lasting_error"


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    return Run(DeviceProject(tmp_path_factory.mktemp("strict"), files(*STRICT) | DEMO))


@pytest.fixture(scope="module")
def hf32(tmp_path_factory):
    return Run(DeviceProject(tmp_path_factory.mktemp("hf32"), files("hf32") | DEMO), "--mode", "tf32")


@pytest.fixture(scope="module")
def transferred(tmp_path_factory):
    conftest = {"conftest.py": "from torch_npu.contrib import transfer_to_npu\n"}
    return Run(DeviceProject(tmp_path_factory.mktemp("transferred"), files("transferred") | conftest), "--device=auto")


@cases(*STRICT)
def test_in_mode_strict(strict, name):
    strict.assert_as_named(name)


@cases("hf32")
def test_with_hf32(hf32, name):
    hf32.assert_as_named(name)
    assert "rounding" not in name or hf32.scope(name) == ("npu", "tf32")


def test_a_fused_operators_rounding_is_not_put_down_to_float32(hf32):
    assert hf32.finding("test_rounding__fused_operator")["diagnosis"]["precision"] == "TF32"


@pytest.mark.parametrize("mode", ["strict", "hf32"])
def test_the_demo_gets_the_causes_that_it_gets_on_the_cpu(request, mode):
    """But for its Triton kernel, which the test device cannot run."""
    run = request.getfixturevalue(mode)
    causes = {"mean_loss": "unstable", "softmax": "nonfinite", "split_k_matmul": "rounding"}

    assert {name: run.finding(f"test_{name}")["cause"] for name in causes} == causes
    assert [name for name in causes if run.finding(f"test_{name}")["suggestion"]] == ["split_k_matmul"]


@cases("transferred")
def test_under_transfer_to_npu(transferred, name):
    transferred.assert_as_named(name)


def test_the_npu_does_not_pass_for_cuda_and_its_wrappers_are_not_the_users_code(transferred):
    assert transferred.results.run.machine.device == "npu"
    assert transferred.finding("test_rounding__cast_with_to")["diagnosis"]["location"].startswith("test_0_transferred")


def test_an_entry_is_scoped_to_the_device_and_mode_that_were_really_used(strict):
    assert strict.scope("test_rounding__memory_statistics_are_reset") == ("npu", "strict")
    assert strict.scope("test_rounding__cube_math_type") == ("npu", "tf32")


def test_true_float64_is_measured_as_such(strict):
    assert strict.tests["test_logic__true_float64"].checks[0].stats.max_abs == pytest.approx(1e-10, rel=1e-3)


def test_a_demoted_reference_is_sent_to_the_cpu(strict):
    assert "`.cpu().double()`" in strict.finding("test_reference__reference_that_is_not_float64")["diagnosis"]["advice"]


def test_the_vendors_comparator_fails_with_mismatches_by_its_own_rule(strict):
    stats = strict.tests["test_rounding__the_cpus_side_comes_first"].checks[0].stats

    assert stats.max_abs < 6e-4
    assert 0 < stats.mismatched < stats.total


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_unverified__operator_with_no_form", "`aten._cslt_compress`"),
        ("test_unverified__lstm_with_dropout", "its dropout is on"),
        ("test_error__reads_out_of_range", "a kernel read out of range"),
    ],
)
def test_what_is_to_blame_is_named(strict, name, words):
    assert words in strict.finding(name)["message"]


def test_plain_pytest_applies_the_entries_of_a_strict_run_unless_a_flag_is_at_work(transferred):
    """Plain pytest leaves HF32 on for convolutions."""
    project = transferred.project
    assert project.tolbot("apply", "results.json").returncode == 0
    entries = json.loads((project.root / "tolerances.json").read_text())["entries"]
    convolution = {"test": "*::test_passes__convolution", "mode": "strict", "atol": 1.0, "rtol": 0.0}
    project.entries(*entries, convolution)

    done = project.pytest("-rA")

    assert passing(done) == {"test_rounding__half", "test_rounding__cast_with_to"}, done.stdout
    assert "is for mode strict, but `torch.npu.conv.allow_hf32` is on" in done.stdout


def test_plain_pytest_applies_the_entries_of_a_tf32_run(hf32):
    hf32.project.tolbot("apply", "results.json")

    passed = passing(hf32.project.pytest("-rA", "test_0_hf32.py"))

    assert passed >= {name for name in hf32.tests if "rounding" in name}
    assert "test_logic__wrong_factor" not in passed


@pytest.mark.parametrize("command", ["doctor", "run"])
def test_a_device_that_will_not_start_is_exit_3(tmp_path, command):
    project = DeviceProject(tmp_path, files("transferred"))

    done = project.tolbot(command, "--device", "npu", env={"TEST_DEVICE_FAULT": "start"})

    assert done.returncode == 3
    assert "does not start: NPU error: aclInit failed, error code is 507008. Check with `npu-smi info`" in done.stderr
