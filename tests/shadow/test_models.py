"""Models as users have them: loaded, cast as a whole, quantized, and too large to copy."""

import copy
import ctypes

import pytest
import torch
from torch import nn, randn

from tolbot.model.setting_values import Settings
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.storages import note_existing_tensors

pytestmark = pytest.mark.quick
BRAIN = torch.bfloat16


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        mixed = self.mix(self.norm(x))
        return x + mixed * mixed.float().softmax(-1).to(x.dtype)


def network(width=32):
    return nn.Sequential(Block(width), Block(width), Block(width))


def loaded(model):
    """As safetensors gives them: on memory that no operator wrote."""
    state = {name: bytearray(ctypes.string_at(t.data_ptr(), t.nbytes)) for name, t in model.state_dict().items()}
    shapes = {name: (t.shape, t.dtype) for name, t in model.state_dict().items()}

    def load():
        with torch.device("meta"):
            fresh = network()
        tensors = {
            n: torch.frombuffer(bytearray(raw), dtype=shapes[n][1]).view(shapes[n][0]) for n, raw in state.items()
        }
        fresh.load_state_dict(tensors, assign=True)
        return fresh

    return load


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), atol=1e-7, rtol=0)


def verdict_on(case, **settings):
    torch.manual_seed(1)
    (verdict,) = diagnose(torch.no_grad()(case), Settings(**settings))
    return verdict


def ways(name):
    torch.manual_seed(0)
    wide = network()
    narrow = copy.deepcopy(wide).to(BRAIN)
    load, load_narrow = loaded(wide), loaded(narrow)
    note_existing_tensors()
    return {
        "cast in the test": lambda: (wide, copy.deepcopy(wide).to(BRAIN)),
        "cast in a fixture": lambda: (wide, narrow),
        "loaded twice": lambda: (load(), load().to(BRAIN)),
        "loaded in each dtype": lambda: (load(), load_narrow()),
    }[name]


@pytest.mark.parametrize("fault", [None, "epsilon", "scale"])
@pytest.mark.parametrize("way", ["cast in the test", "cast in a fixture", "loaded twice", "loaded in each dtype"])
def test_a_cast_model_is_rounding_unless_one_layer_differs(way, fault):
    models = ways(way)

    def case():
        wide, narrow = models()
        if fault == "epsilon":
            narrow[1].norm.eps = 1e-6
        if fault == "scale":
            narrow[1].norm.weight.mul_(1.01)
        x = randn(16, 32).to(BRAIN)
        close(narrow(x), wide(x.float()))

    verdict = verdict_on(case)
    assert (verdict.cause, verdict.reason) == (("logic", "twins-differ") if fault else ("rounding", None))
    assert not fault or verdict.parts_at.module == "1.norm"


def test_a_weight_that_a_fixture_changed_by_one_step_shows():
    wide, narrow = ways("cast in a fixture")()
    narrow[2].norm.weight.data[3] += 2**-7
    verdict = verdict_on(lambda: close(narrow(x := randn(16, 32).to(BRAIN)), wide(x.float())))
    assert (verdict.cause, verdict.parts_at.module) == ("logic", "2.norm")


def test_an_epsilon_that_follows_the_dtype_is_no_fault():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x / (x.norm(dim=-1, keepdim=True) + torch.finfo(x.dtype).tiny))

    def case():
        model, x = Scaled(32, 32).half(), randn(16, 32).half()
        close(model(x), model.double()(x.double()))

    assert verdict_on(case).cause == "rounding"


def test_weights_take_none_of_the_budget():
    """They fill 48 MiB in both dtypes, and 256 MiB in float64."""
    wide = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    note_existing_tensors()

    def case():
        x = randn(4, 1024).to(BRAIN)
        close(copy.deepcopy(wide).to(BRAIN)(x), wide(x.float()))

    assert verdict_on(case, diagnose_memory=24).cause == "rounding"
    assert verdict_on(case, diagnose_memory=4).reason == "out-of-memory"


@pytest.mark.parametrize(("factor", "cause"), [(3.0, "rounding"), (3.1, "excess")])
@pytest.mark.parametrize("seen", [True, False])
def test_large_data_may_be_written_to(seen, factor, cause):
    def case():
        x = randn(512, 512)
        expected = x.double() / 3
        if seen:
            x.div_(factor)
        else:
            result = x / factor
            ctypes.memmove(x.data_ptr(), result.data_ptr(), x.nbytes)
        torch.testing.assert_close(x.double(), expected, atol=1e-9, rtol=0)

    assert verdict_on(case).cause == ("logic" if seen and cause == "excess" else cause)


@pytest.mark.parametrize(("step", "cause"), [(1.0, "rounding"), (1.001, "logic")])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_loop_that_fills_a_buffer_keeps_one_copy_of_it(dim, step, cause):
    """A copy for each step would take all of the budget."""

    def case():
        x = randn(128, 128)
        out = torch.empty_like(x)
        out.select(dim, 0).copy_(x.select(dim, 0))
        for t in range(1, 128):
            out.select(dim, t).copy_(out.select(dim, t - 1) + x.select(dim, t) * (step if t == 70 else 1.0))
        torch.testing.assert_close(out.double(), x.double().cumsum(dim), atol=1e-9, rtol=0)

    assert verdict_on(case, diagnose_memory=8).cause == cause


def codes(w, top=127, spare=1.0):
    scale = w.abs().amax(1, keepdim=True) / (top + 0.5) * spare
    return (w / scale).round().clamp(-top - 1, top), scale


def through_int8(x, w, off):
    q, scale = codes(w)
    return x @ (q.to(torch.int8).float() * scale * off).T


def through_int4(x, w, off):
    q, scale = codes(w, 7)
    return x @ (q * scale * off).T


def with_a_zero_point(x, w, off):
    low, high = w.aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    q = ((w / scale).round() + (-low / scale).round()).clamp(0, 255).to(torch.uint8)
    return x @ ((q.to(torch.int32) - (-low / scale).round().int()) * scale * off).T


def integer_product(x, w, off):
    (a, by_row), (b, by_column) = codes(x), codes(w)
    return torch._int_mm(a.to(torch.int8), b.to(torch.int8).T) * by_row * by_column.T * off


def through_float8(x, w, off):
    scale = w.abs().max() / 448
    return x @ ((w / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale * off).T


@pytest.mark.parametrize("off", [1.0, 1.02])
@pytest.mark.parametrize("layer", [through_int8, through_int4, with_a_zero_point, integer_product, through_float8])
def test_quantizing_is_rounding_and_a_wrong_scale_is_not(layer, off):
    def case():
        x, w = randn(32, 64), randn(48, 64)
        torch.testing.assert_close(x @ w.T, layer(x, w, off), atol=1e-7, rtol=0)

    verdict = verdict_on(case)
    assert (verdict.cause.is_rounding and not verdict.reason) == (off == 1), verdict.explanation
    assert verdict.remedy is None
    assert off != 1 or (verdict.cause == "rounding" and verdict.precision in ("8-bit", "4-bit", "float8_e4m3fn"))


def wasteful(w):
    q, scale = codes(w, spare=2)
    return q * scale


def truncated(w):
    scale = w.abs().max() / 127
    return (w / scale).to(torch.int8) * scale


def clipped(w):
    scale = w.abs().max() / 200
    return (w / scale).round().clamp(-128, 127) * scale


def unscaled(w):
    return (w * 1e-2).to(torch.float8_e4m3fn).float() * 100


def packed(w):
    q, scale = codes(w, 7)
    return (((q + 8).to(torch.uint8) << 4 >> 4).float() - 8) * scale


@pytest.mark.parametrize(
    ("quantize", "cause"),
    [
        (wasteful, "unverified"),
        (truncated, "logic"),
        (clipped, "logic"),
        (unscaled, "unverified"),
        (packed, "unverified"),
    ],
)
def test_a_suspect_quantizer_is_not_verified(quantize, cause):
    assert verdict_on(lambda: close(quantize(w := randn(48, 64)), w)).cause == cause


@pytest.mark.parametrize(("top", "cause"), [(127, "rounding"), (126, "logic")])
def test_sides_that_quantize_alike_may_land_on_neighbouring_codes(top, cause):
    def case():
        w = randn(48, 64).half()
        (q, scale), (wide_q, wide_scale) = codes(w, top), codes(w.float())
        close(q.float() * scale.float(), wide_q * wide_scale)

    assert verdict_on(case).cause == cause


@pytest.mark.parametrize(("factor", "cause"), [(1.0, "rounding"), (1.0001, "logic")])
def test_a_subclass_that_wraps_tensors_is_followed(factor, cause):
    from torch.testing._internal.two_tensor import TwoTensor

    def case():
        x = randn(32, 32)
        close((TwoTensor(x, x.clone()) @ x * factor).a, x.double() @ x.double())

    assert verdict_on(case).cause == cause
