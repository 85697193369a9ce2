"""Faults planted in the compiler: tolbot names each, offers no tolerance, and its fallback fixes the check."""

import re

import pytest

from support.compiler import needs_a_compiler
from support.project import Project

PLANTED = """
    import torch
    from torch._inductor import decomposition, lowering

    aten, tanh = torch.ops.aten, lowering.lowerings[torch.ops.aten.tanh.default]
    decomposition.decompositions[aten.silu.default] = lambda x: x * torch.sigmoid(1.02 * x)
    lowering.lowerings[aten.tanh.default] = lambda x: lowering.mul(tanh(x), 1.01)
    decomposition.fast_random_decomps.cache_clear()
    # Keeps the wrong code apart from everything else in the compile caches.
    torch.compiler.config.cache_key_tag += "planted"
"""
SUITE = """
    import torch, tolbot

    def test_decomposition():
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Linear(32, 8))
        tolbot.check_model(model, torch.randn(64, 16))

    def both(x):
        return torch.nn.functional.silu(x) + x.tanh()

    compiled = torch.compile(both)

    def test_two_faults():
        x = torch.randn(64, 16)
        torch.testing.assert_close(compiled(x), both(x))
"""
FIXED = """
    import pytest, torch, tolbot, test_it

    def test_fall_back_lasts_for_its_block():
        with tolbot.fall_back("aten.silu"):
            test_it.test_decomposition()
        with pytest.raises(AssertionError, match="needs multiplier"):
            test_it.test_decomposition()

    def test_inductors_own_setting():
        {setting}
        test_it.test_decomposition()
        test_it.test_two_faults()
"""
ASCEND = "torch_npu/_inductor/ascend_npu_ir/ascend_npu_ir/config.py"
# As in torch_npu, each kernel's name ends in a counter for the process, and membership alone forces its fallback.
ASCEND_SUITE = """
    import itertools, torch, tolbot

    counter = itertools.count()

    def backend(graph, inputs):
        from torch_npu._inductor.ascend_npu_ir.ascend_npu_ir import config

        for node in [node for node in graph.graph.nodes if node.op == "call_method"]:
            fused = f"mlir_fused_{node.target}_{next(counter)}" not in config.force_fallback_kernel_names
            if fused and node.target in ("cos", "exp"):
                node.op, node.target = "call_function", lambda x, name=node.target: getattr(x, name)() * 1.01
        graph.recompile()
        return graph.forward

    def test_model():
        model = lambda x: x.sin().cos().tanh().atan().exp()
        tolbot.check_model(model, torch.randn(64), compile=lambda model: torch.compile(model, backend=backend))
"""


def findings_of(project):
    project.run()
    return {finding["test"].partition("::")[2]: finding for finding in project.report()["findings"]}


def setting_of(finding):
    """The last command that the advice quotes."""
    return re.findall("`(.*?)`", finding["diagnosis"]["advice"])[-1]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("planted"), {"conftest.py": PLANTED, "test_it.py": SUITE})
    return project, findings_of(project)


@needs_a_compiler
def test_a_wrong_decomposition_is_named_and_gets_no_bump(planted):
    finding = planted[1]["test_decomposition"]
    assert (finding["cause"], finding["suggestion"], finding["candidate"]) == ("logic", None, None)
    assert finding["diagnosis"]["fallbacks"] == ["aten.silu.default"]
    assert "Inductor's decomposition of `aten.silu.default`" in finding["diagnosis"]["advice"]


@needs_a_compiler
def test_fallbacks_add_up(planted):
    finding = planted[1]["test_two_faults"]
    assert (finding["cause"], finding["suggestion"]) == ("excess", None)
    assert finding["diagnosis"]["fallbacks"] == ["aten.silu.default", "aten.tanh.default"]
    assert "lowering of `aten.tanh.default`" in finding["diagnosis"]["advice"]


@needs_a_compiler
def test_the_printed_setting_makes_the_checks_pass(planted, tmp_path):
    fixed = FIXED.format(setting=setting_of(planted[1]["test_two_faults"]))
    project = Project(tmp_path, {"conftest.py": PLANTED, "test_it.py": SUITE, "test_mended.py": fixed})
    done = project.pytest("test_mended.py")
    assert "2 passed" in done.stdout, done.stdout


def test_ascend_gets_kernel_names(tmp_path):
    project = Project(tmp_path, {ASCEND: "force_fallback_kernel_names = {}\n", "test_it.py": ASCEND_SUITE})
    finding = findings_of(project)["test_model"]
    assert finding["suggestion"] is None
    assert finding["diagnosis"]["fallbacks"] == ["mlir_fused_cos_1", "mlir_fused_exp_4"]
    project.write("conftest.py", setting_of(finding))
    assert "1 passed" in project.pytest().stdout
