"""Triton launches under the interpreter, which has to be chosen before Triton is imported."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch import randn
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from support.project import REPOSITORY
from support.samples import load_module
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.triton import tracer

N = tl.constexpr(64)
FIELD = {
    f"{path.parent.name}/{path.stem}::{name}": case
    for path in sorted((REPOSITORY / "benchmarks" / "field").glob("*/test_*.py"))
    if path.parent.name not in ("blind3", "stored")  # They need pytest. `benchmarks/field/score.py` runs them.
    for name, case in vars(load_module(path)).items()
    if name.startswith("test_")
}


@pytest.fixture(autouse=True)
def loops_that_work_with_any_numpy(monkeypatch):
    """Before 3.7, Triton's interpreter takes `int` of a 1-D array for a loop's bound, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda block: int(block.handle.data.item())

    if triton.__version__.startswith(("3.5.", "3.6.")):
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


def verdict_on(case):
    torch.manual_seed(0)
    (verdict,) = diagnose(case)
    return verdict


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", FIELD)
def test_field(name):
    marks = getattr(FIELD[name], "pytestmark", ())
    verdict = verdict_on(partial(FIELD[name], *(mark.args[1][0] for mark in marks)))
    offered = verdict.cause.is_rounding and verdict.reason is None
    if "::test_choice" in name or "stats_saved_in_half" in name:
        assert verdict.remedy, verdict.explanation
    elif "bug_scalars_in_float32" in name:  # A known miss: float32 is the convention for scalars.
        assert verdict.cause == "rounding"
    elif "embedding_cast_last" in name:  # The test's own cast can't be told from a stray one.
        assert verdict.reason == "stray-cast"
    else:
        assert offered == ("::test_rounding" in name), verdict.explanation
    assert verdict.remedy or verdict.cause != "unstable"


@triton.jit
def joined(gate, total, next_gate, next_total):
    return gate * next_gate, total * next_gate + next_total


@triton.jit
def row_kernel(X, Y, factor, WORK: tl.constexpr):
    offsets = tl.arange(0, N)
    at = tl.program_id(0) * N + offsets
    x = tl.load(X + at).to(tl.float32) * factor
    if WORK == "scan":
        _, y = tl.associative_scan((tl.sigmoid(x), x), 0, joined)
    elif WORK == "argmax":
        y = x / tl.sum(tl.where(offsets == tl.argmax(x, 0), x * x, 0.0), 0)
    elif WORK == "flip":
        y = tl.flip(tl.exp(x), 0) + tl.sort(x)
    elif WORK == "whole":
        y = ((x * 8 + 12582912.0) - 12582912.0) * x / 3
    elif WORK == "quantize":
        y = (x * 20).to(tl.int8).to(tl.float32) * x / 3
    elif WORK == "branch":
        y = x / 3 if tl.sum(x, 0) > 0 else x / 7
    elif WORK == "moments":
        mean = tl.sum(x, 0) / N
        y = (x - mean) * tl.rsqrt(tl.sum(x * x, 0) / N - mean * mean)
    elif WORK == "softplus":
        y = tl.log(tl.exp(x) + 1)
    elif WORK == "decay":
        y = 1 - tl.exp2(-tl.exp(x) * 1.4426950408889634)
    elif WORK == "softmax":
        y = tl.exp(x) / tl.sum(tl.exp(x), 0)
    elif WORK == "square":
        y = x * x * 3
    elif WORK == "rounded square":
        y = (x * x).to(tl.float16).to(tl.float32) * 3
    elif WORK == "stray":
        y = tl.exp(x).to(tl.float16).to(tl.float32) / 3
    elif WORK == "bits":
        y = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True) / 3
    else:
        y = tl.exp(x) / 3
    tl.store(Y + at, y)


def by_rows(work, x, factor=1.0):
    y = torch.empty_like(x)
    row_kernel[(len(x),)](x, y, factor, work)
    return y


def recurrence(x):
    totals = [x[:, 0]]
    for column in x.T[1:]:
        totals.append(totals[-1] * column.sigmoid() + column)
    return torch.stack(totals, 1)


FORMULAS = {
    "scan": recurrence,
    "argmax": lambda x: x / x.amax(1, keepdim=True).square(),
    "flip": lambda x: x.exp().flip(1) + x.sort().values,
    "whole": lambda x: (x * 8).round() * x / 3,
    "quantize": lambda x: (x * 20).trunc() * x / 3,
    "branch": lambda x: torch.where(x.sum(1, keepdim=True) > 0, x / 3, x / 7),
}


@pytest.mark.parametrize(("factor", "cause"), [(1.0, "rounding"), (1.0005, "logic")])
@pytest.mark.parametrize("work", FORMULAS)
def test_a_fault_no_larger_than_the_rounding_shows(work, factor, cause):
    def case():
        x = randn(4, 64).half()
        close(by_rows(work, x, factor), FORMULAS[work](x.double()))

    verdict = verdict_on(case)
    assert (verdict.cause, "cannot be run in float64" in verdict.explanation) == (cause, False), verdict.explanation


def test_cancellation_inside_a_kernel_names_its_lines():
    def case():
        x = randn(4, 64) + 100
        close(by_rows("moments", x), torch.nn.functional.layer_norm(x.double(), (64,), eps=0))

    verdict = verdict_on(case)
    assert (verdict.cause, verdict.reason) == ("unstable", "cancellation")
    assert "`y` at interpreted_cases.py:" in verdict.remedy.text
    assert "centre the variance" in verdict.remedy.text


@pytest.mark.parametrize(
    ("work", "middle", "formula", "advice"),
    [
        ("softplus", -8, lambda x: x.exp().log1p(), "`log1p(x)`"),
        ("decay", -8, lambda x: -(-x.exp()).expm1(), "`expm1(x)`"),
        ("softmax", -98, lambda x: x.softmax(1), "subtract the maximum"),
    ],
)
def test_a_stable_form_is_named_inside_a_kernel(work, middle, formula, advice):
    verdict = verdict_on(lambda: close(by_rows(work, x := randn(4, 64) + middle), formula(x.double())))
    assert advice in verdict.remedy.text


@pytest.mark.parametrize(
    ("work", "dtype", "formula", "lacking"),
    [
        ("square", torch.float16, lambda x: x * x * 3, "expected"),
        ("square", torch.float32, lambda x: (x * x * 3).half(), "actual"),
        ("rounded square", torch.float16, lambda x: (x * x * 3).half(), "expected"),
        ("square", torch.float32, lambda x: (x * x).half().float() * 3, "actual"),
    ],
)
def test_a_cast_that_a_kernel_makes_or_lacks(work, dtype, formula, lacking):
    def case():
        x, y = randn(4, 64).half(), torch.empty(4, 64, dtype=dtype)
        row_kernel[(4,)](x, y, 1.0, work)
        close(y, formula(x.float()))

    remedy = verdict_on(case).remedy
    assert f"Make the same cast (and back) in `{lacking}" in remedy.text
    assert ("y = x * x * 3" in remedy.source) == (lacking == "actual")


def test_a_stray_cast_inside_a_kernel_is_not_verified():
    verdict = verdict_on(lambda: close(by_rows("stray", x := randn(4, 64)), x.double().exp() / 3))
    assert (verdict.reason, "passes through float16 at interpreted_cases.py:" in verdict.explanation) == (
        "stray-cast",
        True,
    )


def test_a_kernel_that_cannot_be_traced_stays_opaque_and_says_why():
    verdict = verdict_on(lambda: close(by_rows("bits", x := randn(4, 64)), x.double().abs() / 3))
    assert verdict.cause == "rounding"
    assert "cannot be run in float64, since it reads the bits of fp32 as int32" in verdict.explanation
    assert "A bug in it may go undetected below" in verdict.explanation


def test_an_untested_release_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    verdict = verdict_on(lambda: close(by_rows("exp", x := randn(4, 64)), x.double().exp() / 3))
    assert "not tested with Triton 4.0.0" in verdict.explanation


@pytest.mark.parametrize(("factor", "cause"), [(1.0, "rounding"), (1.0003, "logic")])
def test_a_sample_of_a_large_grid_convicts(monkeypatch, factor, cause):
    monkeypatch.setattr(tracer, "WHOLE", 400)
    monkeypatch.setattr(tracer, "SAMPLE", 200)
    verdict = verdict_on(lambda: close(by_rows("exp", x := randn(128, 64).half(), factor) * 2, x.double().exp() / 1.5))
    assert verdict.cause == cause
    assert "of its 128 programs" in verdict.explanation


@triton.jit
def column_sums(X, Y, rows, ATOMIC: tl.constexpr):
    offsets = tl.arange(0, N)
    if ATOMIC:
        tl.atomic_add(Y + offsets, tl.load(X + tl.program_id(0) * N + offsets).to(Y.dtype.element_ty))
    else:
        total = tl.zeros([N], Y.dtype.element_ty)
        for row in range(rows):
            total += tl.load(X + row * N + offsets)
        tl.store(Y + offsets, total)


@pytest.mark.parametrize(("dtype", "cause"), [(torch.float32, "rounding"), (torch.float16, "unstable")])
@pytest.mark.parametrize("atomic", [False, True])
def test_a_long_sum_belongs_in_float32(atomic, dtype, cause):
    def case():
        x, y = torch.rand(200, 64).half(), torch.zeros(64, dtype=dtype)
        column_sums[(200 if atomic else 1,)](x, y, 200, atomic)
        close(y.half(), x.double().sum(0))

    verdict = verdict_on(case)
    assert (verdict.cause, "in float16 over 200 additions" in verdict.explanation) == (cause, cause == "unstable")


@triton.jit
def waves(Y, step, ANGLES: tl.constexpr):
    offsets = tl.arange(0, N)
    angle = tl.program_id(0).to(ANGLES) * (offsets * step).to(ANGLES)
    at = Y + tl.program_id(0) * N + offsets
    tl.store(at, tl.load(at) * tl.cos(angle.to(tl.float32)))


@pytest.mark.parametrize(("angles", "reason"), [(tl.float32, None), (tl.float16, "narrow-positions")])
def test_angles_belong_in_float32(angles, reason):
    def case():
        x = randn(64, 64).half()
        waves[(64,)](y := x.clone(), 1 / 64 / 1.1, angles)
        close(y, x * torch.outer(torch.arange(64.0).double(), torch.arange(64.0).double() / 64 / 1.1).cos())

    assert verdict_on(case).reason == reason


def test_a_result_that_the_source_does_not_explain_is_excess(monkeypatch):
    """The interpreter stands in for a compiler that gets `exp` wrong."""
    real = interpreter.interpreter_builder
    monkeypatch.setattr(real, "create_exp", lambda x: real.unary_op(x, lambda a: 2.7185**a), raising=False)
    verdict = verdict_on(lambda: close(by_rows("exp", x := randn(4, 64)), x.double().exp() / 3))
    assert (verdict.cause, verdict.operator, verdict.parts_at.file) == ("excess", "row_kernel", "interpreted_cases.py")


@torch.library.custom_op("cases::third_of_exp", mutates_args=())
def third_of_exp(x: torch.Tensor, factor: float) -> torch.Tensor:
    return by_rows("exp", x, factor)


def test_a_launch_inside_a_custom_operator_is_traced():
    assert (
        verdict_on(lambda: close(third_of_exp(x := randn(4, 64).half(), 1.0003), x.double().exp() / 3)).cause == "logic"
    )


@triton.autotune(
    [triton.Config({"PARTS": 1}), triton.Config({"PARTS": 2})], [], do_bench=lambda run, **_: [run() or 1.0] * 3
)
@triton.jit
def tuned(X, Y, factor, PARTS: tl.constexpr):
    tile = X.load([0, 0])
    Y.store([0, 0], tl.dot(tile, tile.T).to(tl.float16) * factor)


def test_autotuning_and_descriptors():
    def case():
        x, y = randn(16, 16).half(), torch.empty(16, 16).half()
        tuned[lambda meta: (meta["PARTS"],)](*(TensorDescriptor.from_tensor(t, [16, 16]) for t in (x, y)), 1.0004)
        close(y, x.double() @ x.double().T)

    verdict = verdict_on(case)
    assert verdict.cause == "logic", verdict.explanation
