"""Tests the reference ops for accelerator-only operators against PyTorch's public functions on the CPU."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.nn import functional as F
from torch.testing import assert_close

from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape import schemas
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.kernels.reference_ops import reference_op
from tolbot.shadow.tape.trace import NoFloat64Error, TraceOptions

aten = torch.ops.aten
# A check that depends on one of these is `unverified`, and names it. These are substrings of operator names.
WITHOUT_A_REFERENCE_OP = (
    # They return no tensor.
    *("_use_cudnn", "_use_miopen"),
    # Their operands are packed or quantized in a library's own way.
    *("_cslt", "semi_structured", "int4pack", "_mixed_dtypes_linear", "_scaled_grouped_mm", ".quantized"),
    *("_quantize_tensor", "_scaled_addmm"),
    # Rare.
    *("ctc_loss", "_triton_", "no_dropout_inplace"),
)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def operator(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def in_float64(name, *args, real=None, **kwargs):
    """Runs an operator in float64, as shadow execution does. A required argument that is left out is None."""
    func = operator(name)
    names = [argument.name for argument in func._schema.arguments]
    assert kwargs.keys() <= set(names)
    given = {argument.name: None for argument in func._schema.arguments if not argument.has_default_value()}
    given |= dict(zip(names, args, strict=False)) | kwargs
    kernel = AtenKernel(func, given)
    if real:
        kernel.save_from_real_call(*real)
    with torch.inference_mode():
        return kernel.in_float64(given, TraceOptions())


def grads(results, inputs):
    """Returns random gradients for the results, and the gradients of the inputs that follow from them."""
    given = [torch.randn_like(result) for result in results]
    return given, list(torch.autograd.grad(results, inputs, given))


def test_every_operator_that_only_cuda_has_is_accounted_for():
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    without = []
    for function in yaml.load(text, yaml.CSafeLoader):
        keys = {key.strip() for keys in function.get("dispatch", ()) for key in keys.split(",")}
        if "CUDA" in keys and not any(key == "CPU" or key.startswith("Composite") for key in keys):
            func = operator(name := function["func"].partition("(")[0])
            if not (reference_op(schemas.base_name(func), func._overloadname) or schemas.is_random(func)):
                without.append(name)

    assert "_cudnn_ctc_loss" in without
    assert [name for name in without if not any(part in name for part in WITHOUT_A_REFERENCE_OP)] == []


def test_only_a_draw_is_input_data():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    seeded = [func for func in map(operator, names) if torch.Tag.nondeterministic_seeded in func.tags]
    seen = (func for func in seeded if not schemas.is_composite(func, "CUDA"))
    draws = {schemas.base_name(func) for func in seen if schemas.is_random(func)}

    assert draws - {"_cudnn_init_dropout_state", "_fill_mem_eff_dropout_mask", "_fused_sdp_choice"} == {
        *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "poisson"),
        *("normal", "normal_functional", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like"),
        *("random", "randperm", "uniform", "_sample_dirichlet", "_standard_gamma"),
    }


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("_cslt_compress", {}, "no float64 implementation"),
        ("_scaled_dot_product_flash_attention", {"dropout_p": 0.1}, "dropout_p"),
        ("_flash_attention_forward", {"cum_seq_q": torch.arange(2)}, "cum_seq_q"),
        ("native_dropout", {"p": 0.5}, "random numbers"),
    ],
)
def test_what_cannot_run_in_float64_says_why(name, given, words):
    with pytest.raises(NoFloat64Error, match=words):
        in_float64(name, **given)


@pytest.mark.parametrize("library", ["_cudnn_rnn", "miopen_rnn"])
@pytest.mark.parametrize(
    ("mode", "kind", "options", "lengths"),
    [
        (0, torch.nn.RNN, {"nonlinearity": "relu", "bias": False}, []),
        (1, torch.nn.RNN, {"batch_first": True}, []),
        (2, torch.nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}, []),
        (2, torch.nn.LSTM, {"bias": False, "proj_size": 3}, []),
        (3, torch.nn.GRU, {"num_layers": 2}, [4, 4, 3, 1]),
    ],
)
def test_recurrent_networks(library, mode, kind, options, lengths):
    model, x = kind(5, 6, **options).double(), randn(sum(lengths), 5) if lengths else randn(4, 4, 5)
    layers, weights = model.num_layers * (1 + model.bidirectional), list(model.parameters())
    state = [randn(layers, 4, model.proj_size or 6), *[randn(layers, 4, 6)] * (mode == 2)]
    sequence = torch.nn.utils.rnn.PackedSequence(x, torch.tensor(lengths)) if lengths else x
    output, last = model(sequence, state if mode == 2 else state[0])
    results = [output.data if lengths else output, *(last if mode == 2 else [last])]
    given, expected = grads(results, [x, *state, *weights])
    arguments = {name: getattr(model, name) for name in ("num_layers", "batch_first", "bidirectional", "dropout")}
    arguments |= dict(zip(("hx", "cx"), state, strict=False)) | {"mode": mode, "train": True, "batch_sizes": lengths}
    of_results = dict(zip(("grad_output", "grad_hy", "grad_cy"), given, strict=False))

    assert_close(in_float64(library, x, weights, len(weights) // layers, **arguments), results)
    found = in_float64(f"{library}_backward", x, weights, len(weights) // layers, **arguments, **of_results)
    assert_close([grad for grad in found if grad is not None], expected)


def test_flattened_weights_lie_where_the_real_call_put_them():
    weights, flat = [randn(2, 3), randn(2)], torch.zeros(10)
    real = {"weight_arr": [flat[4:].view(2, 3), flat[:2]]}, flat

    (found,) = in_float64("_cudnn_rnn_flatten_weight", weights, real=real)

    assert_close([found[4:].view(2, 3), found[:2]], weights)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_fused_cells(kind):
    cell, x, h, c = getattr(torch.nn, f"{kind.upper()}Cell")(5, 6).double(), randn(4, 5), randn(4, 6), randn(4, 6)
    results = list(cell(x, (h, c))) if kind == "lstm" else [cell(x, h)]
    given, (of_x, of_h, of_bias, of_last) = grads(results, [x, h, cell.bias_ih, c if kind == "lstm" else cell.bias_hh])
    gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T

    *found, workspace = in_float64(
        f"_thnn_fused_{kind}_cell", *gates, c if kind == "lstm" else h, cell.bias_ih, cell.bias_hh
    )

    assert_close(found, results)
    with torch.no_grad():
        if kind == "lstm":
            of_gates, *rest = in_float64("_thnn_fused_lstm_cell_backward_impl", *given, c, found[1], workspace, True)
            assert_close([of_gates @ cell.weight_ih, *rest], [of_x, of_last, of_bias])
        else:
            fed, held, direct, *biases = in_float64("_thnn_fused_gru_cell_backward", *given, workspace, True)
            assert_close(
                [fed @ cell.weight_ih, held @ cell.weight_hh + direct, *biases], [of_x, of_h, of_bias, of_last]
            )


ROWS, COLUMNS = torch.arange(3)[:, None], torch.arange(5)
TOP_LEFT, BOTTOM_RIGHT = COLUMNS <= ROWS, COLUMNS <= ROWS + 2


@pytest.mark.parametrize(
    ("name", "options", "visible"),
    [
        ("_scaled_dot_product_flash_attention", {"is_causal": True}, BOTTOM_RIGHT),
        ("_scaled_dot_product_efficient_attention", {"is_causal": True, "scale": 0.3}, TOP_LEFT),
        ("_scaled_dot_product_efficient_attention", {"attn_bias": randn(2, 4, 3, 5)}, None),
        ("_scaled_dot_product_cudnn_attention", {"is_causal": True}, TOP_LEFT),
        ("_scaled_dot_product_fused_attention_overrideable", {}, None),
        ("_cudnn_attention_forward", {}, None),
        ("_flash_attention_forward", {"is_causal": True, "window_size_left": 1}, BOTTOM_RIGHT & (COLUMNS > ROWS)),
        ("_efficient_attention_forward", {"custom_mask_type": 1}, TOP_LEFT),
        ("_efficient_attention_forward", {"custom_mask_type": 2}, BOTTOM_RIGHT),
    ],
)
def test_attention(name, options, visible):
    inputs, bias = [randn(2, 4, 3, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8)], options.get("attn_bias")
    mask = visible if bias is None else bias
    out = F.scaled_dot_product_attention(*inputs, mask, scale=options.get("scale"), enable_gqa=True)
    (given,), expected = grads([out], inputs if bias is None else [*inputs, bias])
    if name in ("_flash_attention_forward", "_efficient_attention_forward"):
        out, given, *rest = (x.transpose(1, 2) for x in (out, given, *inputs, *expected))
        inputs, expected = rest[:3], rest[3:]

    assert_close(in_float64(name, *inputs, **options), [out])
    assert_close(in_float64(f"{name.removesuffix('_forward')}_backward", given, *inputs, **options), expected)


def test_dropout_keeps_the_mask_that_was_drawn():
    x, keep = randn(3, 7), torch.rand(3, 7) < 0.75
    packed = (F.pad(keep.flatten(), (0, 107)).view(16, 8) << torch.arange(8)).sum(1).to(torch.uint8)

    for mask in keep, keep.to(torch.uint8), packed:
        assert_close(in_float64("native_dropout", x, 0.25, True, real=({}, (x, mask))), [x * keep / 0.75])
        assert_close(in_float64("_fused_dropout", x, 0.75, real=({}, (x, mask))), [x * keep / 0.75])
        assert_close(in_float64("native_dropout_backward", x, mask, 2.0), in_float64("_masked_scale", x, keep, 2.0))


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_batch_norm_whole_and_synchronised(library):
    x, weight, bias = randn(6, 3, 4), randn(3), randn(3)
    running, theirs, gathered = ([torch.zeros(3).double(), torch.ones(3).double()] for _ in range(3))
    out = F.batch_norm(x, *running, weight, bias, True, 0.1, 1e-3)
    (given,), expected = grads([out], [x, weight, bias])

    found, *saved = in_float64(f"{library}_batch_norm", x, weight, bias, *theirs, True, 0.1, 1e-3)
    assert_close([found, *theirs], [out, *running])
    assert_close(in_float64(f"{library}_batch_norm_backward", x, given, weight, None, None, *saved, 1e-3), expected)

    parts = map(torch.stack, zip(*(in_float64("batch_norm_stats", part, 1e-3) for part in x.split(4)), strict=True))
    counts = torch.tensor([16.0, 8.0]).double()
    assert_close(in_float64("batch_norm_gather_stats_with_counts", x, *parts, *gathered, 0.1, 1e-3, counts), saved)
    assert_close([*in_float64("batch_norm_elemt", x, weight, bias, *saved, 1e-3), *gathered], [out, *running])
    plain, weighted, *of_parameters = in_float64("batch_norm_backward_reduce", given, x, *saved, weight)
    of_x = in_float64("batch_norm_backward_elemt", given, x, *saved, weight, plain, weighted, counts.int())
    assert_close([*of_x, *of_parameters], expected)


def test_rms_norm_keeps_the_eps_of_the_real_dtype():
    x, weight = randn(4, 2, 3) * 1e-3, randn(2, 3)
    out = F.rms_norm(x, (2, 3), weight, torch.finfo(torch.float32).eps)
    (given,), expected = grads([out], [x, weight])

    found, rstd = in_float64("_fused_rms_norm", x, [2, 3], weight, real=({"input": x.half()}, None))

    assert_close([found, *in_float64("_fused_rms_norm_backward", given, x, [2, 3], rstd, weight)], [out, *expected])


def test_convolutions():
    x, weight, bias, z = randn(2, 4, 6, 6), randn(4, 1, 3, 3), randn(4), randn(2, 4, 3, 2)
    steps = {"stride": [2, 2], "padding": [1, 0], "dilation": [1, 1]}
    grouped, out = steps | {"groups": 4}, F.conv2d(x, weight, bias, groups=4, **steps)
    (given,), expected = grads([out], [x, weight, bias])
    general = grouped | {"transposed": False, "output_padding": [0, 0]}
    buffer = torch.empty_like(out)

    for library in "cudnn", "miopen":
        assert_close(in_float64(f"{library}_convolution", x, weight, **grouped), [F.conv2d(x, weight, **grouped)])
        assert_close(
            in_float64(f"{library}_convolution_add_relu", x, weight, z, 2, bias, **grouped), [(out + 2 * z).relu()]
        )
        found = in_float64(f"{library}_convolution_transpose", x, weight, output_padding=[1, 0], **grouped)
        assert_close(found, [F.conv_transpose2d(x, weight, output_padding=[1, 0], **grouped)])
    in_float64("_conv_depthwise2d.out", x, weight, [3, 3], bias, **steps, out=buffer)
    assert_close([buffer, *in_float64("convolution_overrideable", x, weight, bias, **general)], [out, out])
    assert_close(
        in_float64("convolution_backward_overrideable", given, x, weight, output_mask=[True] * 3, **general), expected
    )


def test_grid_sampling():
    x, theta = randn(2, 3, 4, 5), randn(2, 2, 3)
    grid = F.affine_grid(theta, x.shape, align_corners=True)
    out = F.grid_sample(x, grid, align_corners=True)
    (given,), (*expected, of_theta) = grads([out], [x, grid, theta])

    assert_close(in_float64("cudnn_affine_grid_generator", theta, *x.shape), [grid])
    assert_close(in_float64("cudnn_affine_grid_generator_backward", expected[1], *x.shape), [of_theta])
    assert_close(in_float64("cudnn_grid_sampler", x, grid), [out])
    assert_close(in_float64("cudnn_grid_sampler_backward", x, grid, given), expected)


def test_matmuls():
    a, b, bias = randn(4, 256), randn(256, 130), randn(130)
    rows, columns, across, blocks = randn(4, 1), randn(1, 130), randn(4, 2), randn(2, 2)
    by_blocks = (a * across.repeat_interleave(128, 1)) @ (b * torch.kron(blocks, torch.ones(128, 128))[:, :130])
    (given,), (of_a, of_b, of_bias) = grads([a @ b + bias], [a, b, bias])

    assert_close(in_float64("addmm.dtype", bias, a, b, torch.float64, alpha=2), [bias + 2 * a @ b])
    assert_close(in_float64("_scaled_mm", a, b, rows, columns, bias), [a @ b * rows * columns + bias])
    assert_close(in_float64("_scaled_mm", a, b, across, blocks), [by_blocks])
    assert_close(in_float64("matmul_backward", given, a, b), [of_a, of_b])
    assert_close(in_float64("linear_backward", a, given, b.T), [of_a, of_b.T, of_bias])


def lstm(bias, factor):
    model = torch.nn.LSTM(8, 8, num_layers=2, bidirectional=True, batch_first=True, bias=bias)
    wide, x = copy.deepcopy(model).double(), torch.randn(4, 6, 8)
    model(x)[0].square().sum().backward()
    wide(x.double())[0].square().sum().backward()
    assert_close(model.weight_hh_l0.grad * factor, wide.weight_hh_l0.grad, atol=0, rtol=0, check_dtype=False)


def fused_adam(factor):
    weight, grad = torch.randn(256), torch.randn(256)
    ours, theirs = weight.clone(), weight.double()
    ours.grad, theirs.grad = grad * 4, grad.double()
    optimizer = torch.optim.AdamW([ours], lr=0.1 * factor, fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(0.0)
    optimizer.step()
    torch.optim.AdamW([theirs], lr=0.1).step()
    assert_close(ours, theirs, atol=0, rtol=0, check_dtype=False)


def scaled_mm(factor):
    a, b = (torch.randn(32, 32).to(torch.float8_e4m3fn) for _ in range(2))
    out = torch._scaled_mm(a, b.T, torch.tensor(0.5 * factor), torch.tensor(2.0), out_dtype=torch.bfloat16)
    assert_close(out, a.double() @ b.double().T, atol=0, rtol=0, check_dtype=False)


def rrelu(factor):
    x = torch.randn(256).bfloat16()
    assert_close(F.rrelu(x, 0.1, 0.5 * factor), F.leaky_relu(x.double(), 0.3), atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(("factor", "cause"), [(1.0, "rounding"), (1.02, "logic")])
@pytest.mark.parametrize("case", [partial(lstm, True), partial(lstm, False), fused_adam, scaled_mm, rrelu])
def test_the_cpus_own_fused_operators_run_in_float64(case, factor, cause):
    (verdict,) = diagnose(partial(case, factor))

    assert verdict.cause == cause, verdict.explanation
