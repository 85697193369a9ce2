"""Triton's real autotuner, with a stand-in for the launch and for the clock."""

from collections import defaultdict

from support.project import Project

SUITE = """
    import os, pytest, torch, triton, triton.language as tl
    from triton.runtime.jit import JITFunction

    # Each worker finds another configuration the fastest, and any other process a third.
    FASTEST = {"gw0": 1, "gw1": 2}.get(os.environ.get("PYTEST_XDIST_WORKER"), 3)
    launched, hooked = [], []
    JITFunction.run = lambda kernel, *args, BLOCK, **_: launched.append(BLOCK)

    def timing(call, quantiles):
        call()
        return [abs(launched[-1] - FASTEST)] * 3

    def tuned(extra=None, pre_hook=None):
        configs = [triton.Config({"BLOCK": block, "EXTRA": extra}, pre_hook=pre_hook) for block in range(4)]

        @triton.autotune(configs, key=["KEY"], do_bench=timing)
        @triton.jit
        def kernel(X, KEY: tl.constexpr, BLOCK: tl.constexpr, EXTRA: tl.constexpr):
            pass

        return kernel

    KERNELS = {
        "dtype_in_key": (tuned(), tl.float16),
        "dtype_in_config": (tuned(tl.float16), 1),
        "tuple_in_config": (tuned((1, 2)), 1),
        "function_in_key_and_config": (tuned(lambda: 0), lambda: 0),
        "pre_hook": (tuned(pre_hook=hooked.append), 1),
    }

    @pytest.mark.parametrize("name", KERNELS)
    def test_fails(name):
        kernel, key = KERNELS[name]
        hooked.clear()
        kernel[(1,)](torch.zeros(4), key)
        assert len(kernel.configs) == 4 and bool(hooked) == (name == "pre_hook")
        with open("chosen", "a") as file:
            print(name, launched[-1], file=file)
        x = torch.randn(8)
        torch.testing.assert_close(x + launched[-1], x)

    @pytest.mark.parametrize("repeat", range(3))
    def test_the_run_times_every_configuration(repeat):
        launched.clear()
        tuned(tl.float16)[(1,)](torch.zeros(4), tl.float16)
        assert launched == [0, 1, 2, 3, FASTEST]
"""


def test_a_run_tunes_as_plain_pytest_does_and_each_replay_gets_its_tests_choice(tmp_path):
    project = Project(tmp_path, {"test_tuned.py": SUITE})

    done, results = project.run("--", "-n", "2", env={"TRITON_INTERPRET": "0"})

    causes = [check.diagnosis.cause for test in results.tests for check in test.checks]
    assert causes == ["logic"] * 5, done.stdout
    assert [test.outcome for test in results.tests if "every" in test.id] == ["passed"] * 3
    chosen = defaultdict(list)
    for name, block in map(str.split, (tmp_path / "chosen").read_text().splitlines()):
        chosen[name].append(block)
    assert all(len(blocks) > 1 and len(set(blocks)) == 1 for blocks in chosen.values()), chosen
    assert {blocks[0] for blocks in chosen.values()} == {"1", "2"}
