"""Which inequalities are checks, and how they are recorded: snippets that pass, run in process."""

import textwrap

import pytest
import torch

from support.builders import case, results
from support.samples import load_module
from tolbot.capture import hooks
from tolbot.capture.hooks import ast_rewrite, bounds, modules
from tolbot.capture.recorder import Recorder
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.locate import Locator
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.capture.zero_outputs import ZeroOutputs
from tolbot.devices.select import select_device
from tolbot.judge.audit.audit import audit
from tolbot.model.entries import Tolerance
from tolbot.model.tolerances import Tolerances

pytestmark = pytest.mark.quick
MODULE = """
import math, time, weakref
import pytest, torch
import torch.nn.functional as F

def seconds():
    start = time.perf_counter()
    return time.perf_counter() - start

def worst(p, q):
    return (p - q).abs().max().item()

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
    return [(check.dtype, check.tolerance) for check in recorded(folder, body, decorator)]


def recorded(folder, body, decorator=""):
    path = folder / "test_snippet.py"
    path.write_text(MODULE.format(body=textwrap.indent(body, "    "), decorator=decorator))
    module, recorder, zeros = load_module(path), Recorder(), ZeroOutputs()
    watcher = Watcher(Tolerances(), Locator(CodeKinds(folder, ())), select_device("cpu"))
    with hooks.install(watcher) as stack:
        bounds.install(watcher, stack, replaying=False)
        ast_rewrite.recompile(stack, modules.functions_of(vars(module)), vars(module))
        watcher.begin(WatchedTest("test", module.test.__code__, listeners=[recorder, zeros]))
        torch.manual_seed(0)
        module.test()
    zeros.fill(recorder.checks.values())
    return list(recorder.checks.values())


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
        # The metric is below zero here, and the check keeps the dtype that it has when it fails.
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


SMALL = "ref = torch.full((100,), 0.01)\nout, zeros = ref * 1.001, ref * 0\n"


def blind(folder, body):
    checks = recorded(folder, SMALL + body)
    assert len(checks) == 1
    return [finding.message for finding in audit([results(case(*checks))], Tolerances()).findings]


@pytest.mark.parametrize(
    ("metric", "of_zeros"),
    [
        ("(out - ref).abs().max()", 0.01),
        ("abs(ref.numpy() - out.numpy()).mean()", 0.01),
        ("(out - ref).abs().sum().item()", 1),
        ("(out - 0.01).abs().sum()", 1),
        ("torch.linalg.norm(out - ref)", 0.1),
        ("((out - ref) ** 2).mean()", 1e-4),
        ("(out - ref).pow(2).mean().sqrt()", 0.01),
        ("F.mse_loss(out, ref)", 1e-4),
        ("worst(out, ref)", 0.01),
        ("worst(out, ref.neg().neg())", 0.01),
        ("abs(out.sum().item() - 1.0)", 1),
        ("abs(1.0 - out.sum().item())", 1),
    ],
)
def test_a_bound_is_blind_from_the_error_that_zeros_would_give(tmp_path, metric, of_zeros):
    (tmp_path / "wide").mkdir()
    (message,) = blind(tmp_path / "wide", f"error = {metric}\nassert error < {of_zeros * 1.1}")
    assert f"would be only {of_zeros:g}." in message
    assert blind(tmp_path, f"assert {metric} < {of_zeros * 0.9}") == []


@pytest.mark.parametrize(
    ("body", "is_blind"),
    [
        ("assert (zeros.clone() - ref).abs().max() < 0.5", True),
        ("assert ((out - ref).abs() <= 0.5 + 0.1 * ref.abs()).all()", True),
        ("assert ((out - ref).abs() <= 0.001 + 0.1 * ref.abs()).all()", False),
        ("for _ in range(9):\n    assert (out - ref).abs().max() < 0.5", True),
        ("for ref in [ref] * 9 + [ref + 9]:\n    assert (ref * 1 - ref).abs().max() < 0.5", False),
        ("for ref in [ref] * 99 + [ref + 9]:\n    assert (ref * 1 - ref).abs().max() < 0.5", False),
        ("ref[-1] = out[-1] = 9\nassert (out - ref).abs().max() < 0.5", False),
        ("assert (zeros - out).abs().max() < 0.5", False),
        ("assert (out - torch.zeros(100)).abs().max() < 0.5", False),
        ("assert abs(out.mean() - 0) < 0.5", False),
        ("assert (out - ref).abs().sum(0).max() < 0.5", False),
        ("assert (out - ref).abs().max() * 1000 < 0.5", False),
        ("error = abs(out.mean().item() - 0.01)\nerror /= 0.01\nassert error < 0.5", False),
        ("error = (a - b).abs().max()\na = b = ref\nassert error < 0.5", False),
    ],
)
def test_a_bound_is_called_blind_only_where_that_is_certain(tmp_path, body, is_blind):
    assert bool(blind(tmp_path, body)) == is_blind


def test_reading_the_operands_keeps_none_alive_and_leaves_locals_whole(tmp_path):
    body = """
        assert (a - b).abs().max() < 0.5
        alive = weakref.ref(a)
        del a
        assert alive() is None
        given = locals()
        assert (x - b).abs().max() < 0.5
        assert given["x"] is x
    """
    assert len(checks_of(tmp_path, textwrap.dedent(body))) == 2
