"""A loop that is measured in bulk gives the check that one iteration at a time would give."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from msgspec.structs import replace

from support.samples import load_module
from tolbot.capture import hooks
from tolbot.capture.hooks import ast_rewrite, bounds, modules
from tolbot.capture.recorder import Recorder
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.locate import Locator
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.devices.select import select_device
from tolbot.model.entries import Tolerance
from tolbot.model.tolerances import Tolerances

FORMS = {
    "float32": lambda x: x.float(),
    "bfloat16": lambda x: x.bfloat16(),
    "transposed": lambda x: x.T,
    "infinite": lambda x: x.masked_fill(torch.eye(3, 4, dtype=torch.bool), torch.inf),
    "numpy": lambda x: x.numpy()[:, ::2],
    "number": lambda x: x[0, 0].item(),
}


def recorded(form, fault, *, one_at_a_time):
    def loop():
        generator = torch.Generator().manual_seed(0)
        out = torch.empty(3, 4, dtype=torch.float64)
        for step in range(150):
            expected = torch.randn(3, 4, dtype=torch.float64, generator=generator)
            # The buffer is used again, so a loop must keep its values and not the tensor.
            out.copy_(expected + 0.01 * torch.randn(3, 4, generator=generator) + fault * (step == 100))
            torch.testing.assert_close(FORMS[form](out), FORMS[form](expected), atol=0.1, rtol=0.01)

    (check,), notified = watched(loop, one_at_a_time=one_at_a_time)
    return replace(check, digests=None), notified


def watched(loop, *, one_at_a_time=False, module=None):
    """Returns the checks, and how many comparisons the listeners were notified of."""
    notified = []
    recorder = Recorder(hash_all=one_at_a_time, extra_tolerances=[Tolerance(0, 0.002)])
    watcher = Watcher(Tolerances(), Locator(CodeKinds(Path(__file__).parent, ())), select_device("cpu"))
    with hooks.install(watcher) as stack:
        if module:
            bounds.install(watcher, stack, replaying=False)
            ast_rewrite.recompile(stack, modules.functions_of(vars(module)), vars(module))
        watcher.begin(
            WatchedTest("loop", loop.__code__, listeners=[recorder, notified.append], continue_on_failure=True)
        )
        loop()
    return list(recorder.checks.values()), len(notified)


@pytest.mark.parametrize("fault", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_the_statistics_are_the_same(form, fault):
    (bulk, notified), (single, _) = (recorded(form, fault, one_at_a_time=flag) for flag in (False, True))
    assert notified < 10
    assert (bulk.calls, bulk.passed) == (150, not fault)
    assert numpy.allclose(bulk.stats.needs, single.stats.needs, rtol=1e-12)
    assert replace(bulk, stats=replace(bulk.stats, needs=single.stats.needs)) == single


def test_a_long_loop_keeps_the_extremes_of_every_batch():
    def loop():
        for step in range(40):
            expected = torch.ones(4096)
            assert torch.allclose(expected + (0.5 if step == 9 else step / 256), expected, atol=1)

    (check,), notified = watched(loop)
    assert notified < 10
    assert (check.calls, check.stats.max_abs) == (40, 0.5)


CHEAP_CHECKS = {
    "allclose": "assert torch.allclose(out, expected, atol=limit, rtol=0)",
    "strided": "assert torch.allclose(out.expand(3, 2).T, expected.expand(3, 2).T, atol=limit, rtol=0)",
    "inference mode": "with torch.inference_mode():\n        assert torch.allclose(out + 0, expected + 0, 0, limit)",
    "a bound": "assert (out - expected).abs().max() < limit",
    "a number": "if (out - expected).abs().max().item() > limit:\n        raise AssertionError",
    "a signed bound": "assert (out - expected).max() < limit",
}


@pytest.mark.parametrize("fault", [0, 1])
@pytest.mark.parametrize("spelling", CHEAP_CHECKS)
def test_a_cheap_check_keeps_its_callers_and_limits_apart(tmp_path, spelling, fault):
    path = tmp_path / "test_compare.py"
    path.write_text(f"import torch\ndef compare(out, expected, limit):\n    {CHEAP_CHECKS[spelling]}\n")
    module = load_module(path)

    def loop():
        generator = torch.Generator().manual_seed(0)
        for step in range(60):
            expected = torch.randn(2, generator=generator)
            out = expected + 0.01 * torch.randn(2, generator=generator)
            module.compare(out + torch.tensor([0, fault * (step == 50)]), expected, 0.1 if step < 55 else 0.2)
            module.compare(expected, out, 0.1)

    (bulk, notified), (single, _) = (watched(loop, one_at_a_time=flag, module=module) for flag in (False, True))
    assert notified < 40
    assert [(check.calls, check.passed) for check in bulk] == [(55, not fault), (60, True), (5, True)]
    assert [(c.name, c.stats.max_abs) for c in bulk] == [(c.name, c.stats.max_abs) for c in single]


def test_threads_share_a_loop():
    def work(_):
        for step in range(200):
            expected = torch.ones(4096)
            assert torch.allclose(expected + step / 256, expected, atol=1)

    def loop():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [0]))
            list(pool.map(work, range(4)))

    (check,), _ = watched(loop)
    assert (check.calls, check.stats.max_abs) == (1000, 199 / 256)


def test_a_loop_leaves_a_bound_under_vmap_alone(tmp_path):
    path = tmp_path / "test_compare.py"
    path.write_text("def close(out, expected):\n    return (out - expected).abs().max() < 1e-5\n")
    module, ones = load_module(path), torch.ones(3, 4)

    def loop():
        for _ in range(8):
            assert torch.allclose(ones, ones)
        assert torch.vmap(module.close)(ones, ones).all()

    checks, _ = watched(loop, module=module)
    assert [check.calls for check in checks] == [8]
