import pytest

from support.project import Project
from tolbot.run.environment import environment


@pytest.mark.parametrize(
    ("device", "cuda", "ascend"), [("auto", True, True), ("cuda", True, False), ("npu", False, True)]
)
def test_each_accelerator_gets_its_switches_and_stays_visible(device, cuda, ascend):
    variables = environment(device, "strict", 0, {})

    assert (variables.get("CUBLAS_WORKSPACE_CONFIG") == ":4096:8") == cuda
    assert (variables.get("HCCL_DETERMINISTIC") == "true") == ascend
    assert (variables.get("CLOSE_MATMUL_K_SHIFT") == "1") == ascend
    assert (variables.get("ATB_MATMUL_SHUFFLE_K_ENABLE") == "0") == ascend
    assert "TRITON_CACHE_AUTOTUNING" not in variables
    assert not [name for name in variables if "VISIBLE" in name]


def test_a_cpu_run_hides_every_accelerator():
    variables = environment("cpu", "strict", 0, {"CUDA_VISIBLE_DEVICES": "3"})

    assert variables["CUDA_VISIBLE_DEVICES"] == variables["ASCEND_RT_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("mode", "name", "inherited", "in_force"),
    [
        ("strict", "CUBLAS_WORKSPACE_CONFIG", ":16:8", ":16:8"),
        ("strict", "CUBLAS_WORKSPACE_CONFIG", ":4096:2", ":4096:8"),
        ("strict", "PYTHONHASHSEED", "12", "12"),
        ("strict", "PYTHONHASHSEED", "random", "7"),
        ("strict", "HCCL_DETERMINISTIC", "false", "true"),
        ("strict", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1", "0"),
        ("strict", "NVIDIA_TF32_OVERRIDE", "1", "0"),
        ("strict", "NVIDIA_TF32_OVERRIDE", None, None),
        ("tf32", "NVIDIA_TF32_OVERRIDE", "1", "1"),
    ],
)
def test_an_inherited_value_stays_only_if_it_suits_the_run(mode, name, inherited, in_force):
    before = {} if inherited is None else {name: inherited}

    assert (before | environment("auto", mode, 7, before)).get(name) == in_force


@pytest.mark.parametrize("seed", [-1, 2**63])
def test_python_starts_under_any_seed_and_the_variables_need_no_torch(tmp_path, seed):
    script = "import sys, tolbot.run.environment, tolbot.devices.select, tolbot.plugin.session; print(*sys.modules)"

    done = Project(tmp_path).python("-c", script, env=environment("auto", "strict", seed, {}))

    assert done.returncode == 0, done.stderr
    assert "torch" not in done.stdout.split()
