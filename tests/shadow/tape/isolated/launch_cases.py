"""How launches reach the tape. Triton really compiles each kernel, and PyTorch stands in for the driver's launcher."""

import sys
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.storages import note_existing_tensors
from tolbot.shadow.tape.triton import launches

N = tl.constexpr(1024)
VIEWS = {
    torch.float16: (torch.int16, tl.float16),
    torch.float32: (torch.int32, tl.float32),
    torch.float8_e4m3fn: (torch.uint8, tl.float8e4nv),
}
SCALES = [(1 / 3, "rounding"), (0.3333, "logic")]
TORCH_TYPES = {declared: dtype for dtype, (_, declared) in VIEWS.items()}
BY_ADDRESS = {}


@triton.jit
def scaled(X, Y, stride, SCALE: tl.constexpr, TYPE: tl.constexpr = tl.float32):
    offsets = tl.arange(0, N)
    tl.store(Y + offsets, tl.load(X + offsets * stride).to(TYPE, bitcast=True).to(tl.float32) * SCALE)


@triton.jit
def by_table(Table, SCALE: tl.constexpr):
    X, Y = tl.load(Table).to(tl.pointer_type(tl.float32)), tl.load(Table + 1).to(tl.pointer_type(tl.float32))
    tl.store(Y + tl.arange(0, N), tl.load(X + tl.arange(0, N)) * SCALE)


@triton.jit
def by_cast_pointer(X, Y, SCALE: tl.constexpr, TYPE: tl.constexpr):
    offsets = tl.arange(0, N)
    x = tl.load(X.to(tl.pointer_type(TYPE)) + offsets, offsets < N - 1, 0.0)
    tl.store(Y + offsets, x.to(tl.float32) * SCALE)


@triton.jit
def widely(X, Y, size, SCALE, TYPE: tl.constexpr):
    scaled(X, Y, size * size >> 40, SCALE)


@gluon.jit
def in_gluon(X, Y, SCALE: gl.constexpr, TYPE: gl.constexpr):
    offsets = gl.arange(0, N, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(Y + offsets, gl.load(X + offsets) * SCALE)


class Launcher:
    """Like the real one, it writes behind the dispatcher's back, and ignores the values that were compiled in."""

    def __init__(self, source, metadata):
        self.constants = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}

    def __call__(self, _x, _y, _z, _stream, _function, _packed, _metadata, _enter, _exit, *args):
        x, y = args[:2] if "TYPE" in self.constants else map(BY_ADDRESS.get, args[0].tolist())
        with _disable_current_modes():
            x = getattr(x, "base", x).view(TORCH_TYPES[self.constants.get("TYPE", tl.float32)])
            y.copy_(x.float() * self.constants["SCALE"])


@pytest.fixture(autouse=True, scope="module")
def driver(tmp_path_factory):
    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
        load_binary=lambda *_: (None, 1, 32, 0, 1024),
    )
    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=Launcher,
        utils=utils,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(triton.runtime.driver, "_active", stand_in)
        yield


def assert_cause(launch, cause, make=lambda: torch.randn(1024)):
    """`launch` may return what the reference is to use in place of `x`."""

    def case():
        x, y = make(), torch.empty(1024)
        seen = launch(x, y)
        torch.testing.assert_close(y, (x if seen is None else seen).float() / 3, atol=1e-9, rtol=0)

    torch.manual_seed(0)
    (verdict,) = diagnose(case)
    assert verdict.cause == cause, verdict.explanation
    assert cause != "rounding" or (verdict.reason, verdict.precision) == (None, "float32"), verdict.explanation
    assert "cannot" not in verdict.explanation


def compiled_by(origin, scale):
    x = torch.zeros(1024)
    if origin == "compile":
        types = {"X": "*fp32", "Y": "*fp32", "stride": "i32", "SCALE": "constexpr", "TYPE": "constexpr"}
        return triton.compile(ASTSource(scaled, types, {"SCALE": scale, "TYPE": tl.float32}))
    return scaled.warmup(x, x, 1, scale, grid=(1,)) if origin == "warmup" else scaled[(1,)](x, x, 1, scale)


@pytest.mark.parametrize(("scale", "cause"), SCALES)
@pytest.mark.parametrize("origin", ["launch", "warmup", "compile"])
def test_a_kernel_that_was_compiled_before_recording_is_traced(origin, scale, cause):
    runner = compiled_by(origin, scale)[(1, 1, 1)]
    assert_cause(lambda x, y: runner(x, y, 1, scale, tl.float32), cause)


def test_what_was_compiled_in_wins_over_what_is_passed():
    compiled = compiled_by("launch", 0.3333)
    assert_cause(lambda x, y: compiled[(1, 1, 1)](x, y, 0, 1 / 3, None), "logic")
    assert_cause(lambda x, y: compiled[(1, 1, 1)](x, y, 1), "logic")


def test_a_compiled_kernels_arguments_have_the_types_of_its_signature():
    types = {"X": "*fp32", "Y": "*fp32", "size": "i64", "SCALE": "constexpr", "TYPE": "constexpr"}
    runner = triton.compile(ASTSource(widely, types, {"SCALE": 1 / 3, "TYPE": tl.float32}))[(1, 1, 1)]
    assert_cause(lambda x, y: runner(x, y, 1 << 20, 1 / 3, tl.float32), "rounding")


@pytest.mark.parametrize(("capability", "cause"), [(90, "unverified"), (70, "excess")])
def test_an_opaque_kernel_may_use_tf32_only_where_the_chip_has_it(monkeypatch, capability, cause):
    runner, original = (
        in_gluon.warmup(*torch.zeros(2, 1024), 0.3333, tl.float32, grid=(1,))[(1, 1, 1)],
        launches.TritonLaunch,
    )
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", lambda: GPUTarget("cuda", capability, 32))

    def on_the_gpu(call, op, before):
        op.device = "cuda"
        return original(call, op, before)

    def case():
        x, y = torch.randn(1024), torch.empty(1024)
        runner(x, y, 0.3333, tl.float32)
        torch.testing.assert_close(y, x / 3, atol=1e-9, rtol=0)

    monkeypatch.setattr(launches, "TritonLaunch", on_the_gpu)
    (verdict,) = diagnose(case)
    assert verdict.cause == cause and "it is written in Gluon" in verdict.explanation, verdict.explanation


def test_an_argument_may_be_named_kernel():
    @triton.jit
    def pool(X, Y, kernel, SCALE: tl.constexpr, TYPE: tl.constexpr = tl.float32):
        scaled(X, Y, kernel, SCALE)

    def launch(x, y):
        pool[(1,)](x, y, kernel=1, SCALE=1 / 3)

    assert_cause(launch, "rounding")


def test_a_launch_under_another_release_is_recorded_as_opaque(monkeypatch):
    runner = compiled_by("warmup", 0.3333)[(1, 1, 1)]
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    monkeypatch.delattr(triton, "knobs")
    monkeypatch.setitem(sys.modules, "triton.knobs", None)

    def case():
        x, y = torch.randn(1024), torch.empty(1024)
        runner(x, y, 1, 0.3333, tl.float32)
        torch.testing.assert_close(y, x / 3, atol=1e-9, rtol=0)

    (verdict,) = diagnose(case)
    assert verdict.cause == "excess" and "not tested with Triton 3.2.0" in verdict.explanation, verdict.explanation


def test_each_launch_is_taped_once(monkeypatch):
    taped, original, kept = [], launches.TritonLaunch, []
    monkeypatch.setattr(launches, "TritonLaunch", lambda *args: taped.append(1) or original(*args))

    def twice(x, y):
        compiled = scaled[(1,)](x, torch.empty(1024), 1, 1 / 3)
        compiled[(1, 1, 1)](x, y, 1, 1 / 3, tl.float32)
        kept.append(compiled.run)

    assert_cause(twice, "rounding")
    x, y = torch.ones(1024), torch.zeros(1024)
    kept[0](1, 1, 1, *[None] * 6, x, y, 1, None, None)
    assert (len(taped), kept[0].constants["SCALE"], y[0].item()) == (2, 1 / 3, pytest.approx(1 / 3))


@pytest.mark.parametrize(("scale", "cause"), SCALES)
def test_tensors_behind_a_table_of_pointers_are_followed(scale, cause):
    def launch(x, y):
        BY_ADDRESS.update({x.data_ptr(): x, y.data_ptr(): y})
        by_table[(1,)](torch.tensor([x.data_ptr(), y.data_ptr()]), scale)

    assert_cause(launch, cause)


@pytest.mark.parametrize(("scale", "cause"), SCALES)
@pytest.mark.parametrize("dtype", VIEWS, ids=str)
@pytest.mark.parametrize("how", ["view", "view of a copy", "older than the test", "kept as integers"])
def test_a_view_as_another_dtype_changes_no_verdict(how, dtype, scale, cause):
    integers, declared = VIEWS[dtype]
    older = torch.randn(1024, generator=torch.Generator().manual_seed(0)).to(dtype)
    if how == "older than the test":
        note_existing_tensors()

    def viewed(x, y):
        bits = (x.clone() if how == "view of a copy" else x).view(integers)
        bits = bits.clone() if how == "kept as integers" else bits
        scaled[(1,)](bits, y, 1, scale, declared)
        return bits.view(dtype) if how == "kept as integers" else x

    assert_cause(viewed, cause, lambda: older if how == "older than the test" else torch.randn(1024).to(dtype))


@pytest.mark.parametrize(("scale", "cause"), SCALES)
@pytest.mark.parametrize("how", ["reinterpret", "cast of the pointer"])
def test_integers_may_be_loaded_as_floats(how, scale, cause):
    def launch(x, y):
        if how == "reinterpret":
            scaled[(1,)](triton.reinterpret(x.view(torch.int16), tl.float16), y, 1, scale, tl.float16)
        else:
            by_cast_pointer[(1,)](x.view(torch.int16), y, scale, tl.float16)

    assert_cause(launch, cause, lambda: torch.randn(1024).half().index_fill(0, torch.tensor(1023), 0))


def test_a_view_of_a_result_is_opaque_and_has_its_sides_precision():
    def case():
        x, y = torch.randn(1024).half(), torch.empty(1024)
        scaled[(1,)](x.relu().view(torch.int16), y, 1, 1 / 3, tl.float16)
        torch.testing.assert_close(y, x.relu().float() / 3, atol=1e-9, rtol=0)

    (verdict,) = diagnose(case)
    assert verdict.precision == "float32" and "cannot see into" in verdict.explanation, verdict.explanation


def test_an_unseen_write_is_not_missed_through_a_view():
    def case():
        bits = torch.zeros(1024, dtype=torch.int16)
        x = torch.randn(1024) + bits
        with _disable_current_modes():
            bits.copy_((x / 3).half().view(torch.int16))
        torch.testing.assert_close(bits.view(torch.float16).float(), x / 3, atol=1e-9, rtol=0)

    (verdict,) = diagnose(case)
    assert verdict.cause == "rounding" and "cannot see into" in verdict.explanation, verdict.explanation
