"""Which inequalities are checks, and what they are held as: snippets that pass, run in process."""

import textwrap

import pytest
import torch

from support.samples import load_module
from tolbot.capture import hooks
from tolbot.capture.hooks import bounds, modules, rewriting
from tolbot.capture.recorder import Recorder
from tolbot.capture.sites.locate import Locator
from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.devices.select import select_device
from tolbot.model.entries import Tolerance
from tolbot.model.tolerances import Tolerances

pytestmark = pytest.mark.quick
MODULE = """
import math, time
import pytest, torch
import torch.nn.functional as F

def seconds():
    start = time.perf_counter()
    return time.perf_counter() - start

def train(weight, x):
    for _ in range(2):
        loss = ((x * weight - x) ** 2).mean()
        loss.backward()
    return loss

{decorator}
def test():
    x = torch.randn(8)
    a, b = x * 3 / 3, x
{body}
"""


def checks_of(folder, body, decorator=""):
    path = folder / "test_snippet.py"
    path.write_text(MODULE.format(body=textwrap.indent(body, "    "), decorator=decorator))
    module, recorder = load_module(path), Recorder()
    watcher = Watcher(Tolerances(), Locator(Origins(folder, ())), select_device("cpu"))
    with hooks.install(watcher) as stack:
        bounds.install(watcher, stack, replaying=False)
        rewriting.recompile(stack, modules.functions_of(vars(module)), vars(module))
        watcher.begin(WatchedTest("test", module.test.__code__, listeners=[recorder]))
        torch.manual_seed(0)
        module.test()
    return [(check.dtype, check.tolerance) for check in recorder.checks.values()]


@pytest.mark.parametrize(
    "body",
    [
        "memory, time_step = a, b\nassert (memory - time_step).abs().max() < 0.5",
        "latency = (a - b).norm()\nassert latency < 0.5",
        "loss = ((a - b) ** 2).mean()\nassert loss < 0.5",
        "worst = 0\nfor p, q in zip(a, b):\n    worst = max((p - q).abs(), worst)\nassert worst < 0.5",
        "gaps = []\ngaps.append((a - b).abs().max())\nassert max(gaps) < 0.5",
        "v = (a.requires_grad_() - b).abs().max()\nassert v < 0.5\nv.backward()",
        # The walk through these must not double at each line.
        "d = (a - b).abs()\n" + "d = d + 0.001 * d\n" * 40 + "assert d.max() < 0.5",
        "assert torch.lt((a - b).abs(), 0.5).all()",
        "assert not (a - b).abs().gt(0.5).any()",
        # The figure is below zero here, and the check keeps the dtype that it has when it fails.
        "assert ((a - b).abs() - 0.1 * b.abs()).max() <= 0.5",
    ],
)
def test_a_reduced_difference_is_a_check_whatever_it_is_called(tmp_path, body):
    assert checks_of(tmp_path, body) == [("float32", Tolerance(0.5))]


@pytest.mark.parametrize(
    "body",
    [
        "start = time.time()\nd = time.time() - start\nassert abs(d - 1.0) < 1e9",
        "assert abs(seconds() - 1.0) < 1e9",
        "w = torch.ones(8, requires_grad=True)\nfor _ in range(2):\n    ((x * w - b) ** 2).mean().backward()\n"
        "v = F.mse_loss(x * w, b)\nassert v.item() < 0.5",
        "assert train(torch.ones(8, requires_grad=True), x) < 0.5",
        "assert (a - b - 1).abs().max() > 0.5",
        "x = x.sort().values\nassert (x[:-1] - x[1:]).max() <= 0",
        "assert abs(len(a) - len(b)) < 1",
        "assert not math.isclose(a[0].item(), 9.0)",
    ],
)
def test_durations_losses_orders_and_differences_that_must_be_large_stay_out(tmp_path, body):
    assert checks_of(tmp_path, body) == []


def test_the_hooks_run_no_code_twice_and_leave_a_builtin_unbound(tmp_path):
    body = """
        class Limits:
            reads, close = [], math.isclose
            atol = property(lambda self: self.reads.append(1) or 0.5)

        limits = Limits()
        assert ((a - b).abs() <= limits.atol + 0.25 * b.abs()).all()
        assert (limits.reads, limits.close(1.0, 2.0)) == ([1], False)
    """
    assert len(checks_of(tmp_path, textwrap.dedent(body))) == 1


def test_only_a_compiler_keeps_its_function_as_it_is(tmp_path):
    decorator = '@pytest.mark.parametrize("use_jit, jitter", [])\n@pytest.mark.skipif(False, reason="jit")'
    assert checks_of(tmp_path, "assert (a - b).abs().max() < 0.5", decorator) == [("float32", Tolerance(0.5))]


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("assert ((a - b).abs() <= 0.5 + 0.25 * b.abs()).all()", "float32"),
        ("limits = {0: 0.5}\nmost = b.abs() * 0.25 + limits[0]\nassert ((a - b).abs() <= most).all()", "float32"),
        ("assert math.isclose(a[0].item(), b[0].item(), rel_tol=0.25, abs_tol=0.5)", "float64"),
    ],
)
def test_both_components_are_held(tmp_path, body, dtype):
    assert checks_of(tmp_path, body) == [(dtype, Tolerance(0.5, 0.25))]
