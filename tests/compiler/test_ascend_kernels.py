"""The search for fused kernels, against each form that torch_npu's two settings take."""

import os
import sys
from contextlib import ExitStack
from types import ModuleType

import pytest

from tolbot.compiler.ascend_kernels import AscendKernels

MLIR, DEFAULT = "torch_npu._inductor.ascend_npu_ir.ascend_npu_ir", "torch_npu._inductor"


def by_name(config, number):
    return f"mlir_fused_{number}" in config.force_fallback_kernel_names


def by_number(config, number):
    setting = config.force_fallback_kernel_id
    dumps = vars(config).get("dump_fx_graph") or os.environ["INDUCTOR_ASCEND_DUMP_FX_GRAPH"]
    return bool(dumps and setting and isinstance(setting, list) and number in setting)


@pytest.mark.parametrize(
    ("package", "name", "given", "falls_back", "found"),
    [
        (MLIR, "force_fallback_kernel_names", {"mlir_fused_0"}, by_name, ["mlir_fused_1", "mlir_fused_4"]),
        (MLIR, "force_fallback_kernel_names", {"mlir_fused_0": True}, by_name, ["mlir_fused_1", "mlir_fused_4"]),
        (DEFAULT, "force_fallback_kernel_id", [], by_number, ["1", "4"]),
    ],
)
def test_the_faulty_kernels_are_found_and_the_printed_setting_fixes_them(
    monkeypatch, package, name, given, falls_back, found
):
    def install():
        parent, config = ModuleType(package), ModuleType(f"{package}.config")
        parent.config, vars(config)[name] = config, given.copy()
        for module in parent, config:
            monkeypatch.setitem(sys.modules, module.__name__, module)
        return lambda: {number for number in range(6) if falls_back(config, number)} >= {1, 4}

    monkeypatch.setenv("INDUCTOR_ASCEND_DUMP_FX_GRAPH", "")
    monkeypatch.setattr("tolbot.compiler.ascend_kernels._CACHES", {})
    passes = install()
    with ExitStack() as stack:
        kernels = AscendKernels(stack)
        assert not passes()
        kernels.save_names()

        assert kernels.search(passes) == found

    passes = install()
    exec(kernels.setting(found).strip("`"))
    assert passes()
