"""Triton's language, the typing of arguments, and chips. The kernels are real, and PyTorch stands in for the launch."""

import math
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import driver
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tolbot.devices.tf32 import truncate
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.triton.targets import current_target

N = tl.constexpr(32)
V100, A100, H100, B200 = (GPUTarget("cuda", capability, 32) for capability in (70, 80, 90, 100))
MI250, MI300 = (GPUTarget("hip", arch, 64) for arch in ("gfx90a", "gfx942"))


@pytest.fixture
def verdict_on(monkeypatch):
    """Returns a function that diagnoses a launch. Its output gets `device(*inputs)`, against `formula` in float64."""

    def verdict_on(launch, inputs, formula, device=None, dtype=torch.float32):
        outputs = []

        def run(*_, **__):
            outputs[0].copy_(device(*inputs) if device else formula(*(x.double() for x in inputs)))

        def case():
            inputs[:] = [x.clone() for x in inputs]
            expected = formula(*(x.double() for x in inputs))
            outputs[:] = [torch.zeros(expected.shape, dtype=dtype)]
            launch(*inputs, outputs[0])
            torch.testing.assert_close(outputs[0].double(), expected, atol=1e-12, rtol=0)

        monkeypatch.setattr(JITFunction, "run", run)
        (verdict,) = diagnose(case)
        return verdict

    torch.manual_seed(0)
    return verdict_on


def assert_followed(verdict, cause="rounding"):
    assert (verdict.cause, "cannot be run in float64" in verdict.explanation) == (cause, False), verdict.explanation


def use_chip(monkeypatch, chip):
    active = SimpleNamespace(get_current_target=lambda: chip)
    monkeypatch.setattr(type(driver), "active", active, raising=False)


@tl.core._aggregate
class Line:
    slope: tl.tensor
    shift: tl.constexpr

    @tl.core.builtin
    def __init__(self, slope, shift, _semantic=None):
        self.slope = slope
        self.shift = tl.constexpr(shift)

    @triton.jit
    def at(self, x):
        return self.slope * x + self.shift


@triton.jit
def leaky(x, y):
    if x > 0:
        return x * y
    return x / 8


@triton.jit
def further_from_zero(a, b):
    if tl.abs(b) > tl.abs(a):
        a = b
    return a


@triton.jit
def constructs(X, Y, WORK: tl.constexpr, SHIFT: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(X + at)
    if WORK == "libdevice":
        y = libdevice.fma(x, libdevice.rcp_rn(x * x + 1), libdevice.exp10(x)) + libdevice.saturatef(x)
    elif WORK == "whole numbers":
        y = libdevice.round(at * 0.5 - 8) + libdevice.llrint(x * 4) * x + libdevice.float2int_rd(x)
    elif WORK == "isnan":
        y = tl.where(libdevice.isnan(libdevice.sqrt(x)), x, tl.exp(x))
    elif WORK == "max":
        y = min(max(x, -0.5), x * x, 1.0)
    elif WORK == "value":
        y = x + SHIFT.value + N.value
    elif WORK == "topk":
        y = x * tl.sum(tl.topk(x, 4) * tl.arange(1, 5), 0)
    elif WORK == "hints":
        tl.extra.cuda.gdc_wait()
        y, steps = x, 0
        while tl.condition(steps < 2, disable_licm=True):
            y, steps = y * x + steps.to(tl.float32), steps + 1
        assert at < N
        tl.extra.cuda.gdc_launch_dependents()
    elif WORK == "aggregate":
        y = Line(x, SHIFT).at(x)
    elif WORK == "map":
        y = tl.map_elementwise(leaky, x, tl.exp(x))
    elif WORK == "branching reduction":
        y = x / x.reduce(0, further_from_zero)
    elif WORK == "address":
        y = tl.load(X.to(tl.int64).to(tl.pointer_type(tl.float32)) + at) * x
    elif WORK == "methods":
        y = x.exp().sqrt() * x.argmax(0)
    elif WORK == "warps":
        y = x * tl.extra.cuda.num_warps()
    elif WORK == "j0":
        y = libdevice.j0(x)
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(Y + at, y / 3)


HALVES = [math.copysign(math.floor(abs(i / 2 - 8) + 0.5), i - 16) for i in range(32)]
FORMULAS = {
    "libdevice": lambda x: x / (x * x + 1) + 10**x + x.clamp(0, 1),
    "whole numbers": lambda x: torch.tensor(HALVES) + (x * 4).round() * x + x.floor(),
    "isnan": lambda x: torch.where(x < 0, x, x.exp()),
    "max": lambda x: x.clamp(-0.5, 1).minimum(x * x),
    "value": lambda x: x + 34,
    "topk": lambda x: x * (x.topk(4).values * torch.arange(1, 5)).sum(),
    "hints": lambda x: x**3 + 1,
    "aggregate": lambda x: x * x + 2,
    "map": lambda x: torch.where(x > 0, x * x.exp(), x / 8),
    "branching reduction": lambda x: x / x[x.abs().argmax()],
    "address": lambda x: x * x,
    "methods": lambda x: x.exp().sqrt() * x.argmax(),
}


@pytest.mark.parametrize("work", FORMULAS)
def test_a_construct_is_followed(verdict_on, work):
    launch, formula = (lambda x, y: constructs[(1,)](x, y, work, 2)), FORMULAS[work]
    assert_followed(verdict_on(launch, [torch.randn(32)], lambda x: formula(x) / 3))


@pytest.mark.parametrize(
    ("work", "reason"), [("j0", "libdevice's `j0`"), ("assembly", "inline assembly"), ("warps", "num_warps()`")]
)
def test_any_other_is_named(verdict_on, work, reason):
    verdict = verdict_on(lambda x, y: constructs[(1,)](x, y, work, 2), [torch.randn(32)], lambda x: x.tanh() / 3)
    assert reason in verdict.explanation


@triton.jit
def scaled(X, Y, flag, wide: tl.int64, large, factor: tl.float64):
    at = tl.arange(0, N)
    x = tl.load(X + at)
    if flag:
        x = x * factor * (wide * wide // large)
    tl.store(Y + at, x)


@pytest.mark.parametrize(("factor", "cause"), [(0.3, "rounding"), (0.3009, "logic")])
def test_arguments_have_the_types_that_the_compiler_gives_them(verdict_on, factor, cause):
    verdict = verdict_on(
        lambda x, y: scaled[(1,)](x, y, True, 3 << 16, 3 << 30, factor),
        [torch.randn(32).bfloat16()],
        lambda x: x * 0.3 * 12,
        lambda x: x.double() * factor * 12,
        torch.bfloat16,
    )
    assert_followed(verdict, cause)


def wrapping(X, Y, step):
    at = tl.arange(0, N)
    tl.store(Y + at, tl.load(X + at) / 3 * (tl.full([N], 127, tl.int8) + step))


@pytest.mark.parametrize(("kept", "total"), [([], -128), (["step"], 128)])
def test_an_argument_of_one_is_a_constant_unless_it_is_not_specialized(verdict_on, kept, total):
    kernel = triton.jit(wrapping, do_not_specialize=kept)
    assert_followed(verdict_on(lambda x, y: kernel[(1,)](x, y, 1), [torch.randn(32)], lambda x: x / 3 * total))


@triton.jit
def gathering(X, Y):
    rows = X.gather(7 - tl.arange(0, 8), 4)
    Y.atomic_add([0, 0], rows / 3)
    Y.atomic_add([0, 0], rows)


def test_descriptors_gather_and_add(verdict_on):
    def launch(x, y):
        gathering[(1,)](TensorDescriptor.from_tensor(x, [1, 8]), TensorDescriptor.from_tensor(y, [8, 8]))

    padded = torch.nn.functional.pad
    assert_followed(verdict_on(launch, [torch.randn(8, 8)], lambda x: padded(x.flip(0)[:, 4:], (0, 4)) * 4 / 3))


@triton.jit
def tile(X, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return X + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def microscaled(A, B, S, C):
    a, b, scales = tl.load(tile(A, N, 64)), tl.load(tile(B, 32, N)), tl.load(tile(S, N, 2))
    tl.store(tile(C, N, N), tl.dot_scaled(a, None, "bf16", b, scales, "e2m1") / 3)


def test_a_microscaled_product(verdict_on):
    def formula(a, packed, scales):
        codes = torch.stack([packed % 16, packed // 16], 1).reshape(64, 32).long()
        b = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()[codes % 8] * (1 - codes // 8 * 2)
        return a @ (b * 2 ** (scales.T.repeat_interleave(32, 0) - 127)) / 3

    inputs = [torch.randn(32, 64).bfloat16(), torch.randint(256, (32, 32)), torch.randint(124, 130, (32, 2))]
    inputs[1:] = [x.to(torch.uint8) for x in inputs[1:]]
    assert_followed(verdict_on(lambda *args: microscaled[(1,)](*args), inputs, formula))


@triton.jit
def product(A, B, C, ROWS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, IMPRECISE: tl.constexpr):
    a, b = tl.load(tile(A, ROWS, DEPTH)), tl.load(tile(B, DEPTH, N))
    tl.store(tile(C, ROWS, N), tl.dot(a, b, input_precision=PRECISION, max_num_imprecise_acc=IMPRECISE))


@pytest.mark.parametrize(
    ("chip", "precision", "default", "cause"),
    [
        (A100, None, None, "rounding"),
        (A100, None, "ieee", "excess"),
        (A100, "tf32", "ieee", "rounding"),
        (V100, "tf32", None, "excess"),
        (MI250, None, None, "excess"),
        (MI300, None, None, "rounding"),
        (None, None, None, "excess"),
    ],
)
def test_tf32_is_allowed_only_where_it_is_used(monkeypatch, verdict_on, chip, precision, default, cause):
    use_chip(monkeypatch, chip)
    monkeypatch.setenv("TRITON_F32_DEFAULT", default) if default else monkeypatch.delenv("TRITON_F32_DEFAULT", False)
    verdict = verdict_on(
        lambda *args: product[(1,)](*args, 32, 32, precision, None),
        [torch.randn(32, 32), torch.randn(32, 32)],
        torch.matmul,
        lambda a, b: truncate(a) @ truncate(b),
    )
    assert_followed(verdict, cause)


def in_14_bits(a, b):
    total = torch.zeros(len(a), 32)
    for left, right in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        total = ((total + left @ right).view(torch.int32) & -1024).view(torch.float32)
    return total


@pytest.mark.parametrize(
    ("chip", "imprecise", "factor", "cause"),
    [(H100, None, 1, "rounding"), (H100, None, 1.01, "excess"), (H100, 0, 1, "excess"), (B200, None, 1, "excess")],
)
def test_hopper_may_sum_fp8_in_14_bits(monkeypatch, verdict_on, chip, imprecise, factor, cause):
    use_chip(monkeypatch, chip)
    verdict = verdict_on(
        lambda *args: product[(1,)](*args, 64, 256, None, imprecise),
        [torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((64, 256), (256, 32))],
        torch.matmul,
        lambda a, b: in_14_bits(a, b) * factor,
    )
    assert_followed(verdict, cause)
    assert verdict.precision == ("14-bit" if cause == "rounding" else None)


@pytest.mark.parametrize(("rows", "warps", "imprecise"), [(64, 4, 32), (32, 4, 32), (64, 2, 32), (64, 4, 16)])
def test_the_compiler_agrees_on_which_products_those_are(monkeypatch, tmp_path, rows, warps, imprecise):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"ROWS": rows, "DEPTH": 32, "PRECISION": None, "IMPRECISE": imprecise}
    types = {"A": "*fp8e4nv", "B": "*fp8e4nv", "C": "*fp32"} | dict.fromkeys(constants, "constexpr")
    ptx = triton.compile(ASTSource(product, types, constants), H100, {"num_warps": warps}).asm["ptx"]
    use_chip(monkeypatch, H100)
    assert current_target({"num_warps": warps}).sums_fp8_imprecisely((rows, 32), imprecise) == (".e4m3.e4m3" in ptx)
