from functools import partial
from statistics import median

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tolbot.devices.cpu import CpuDevice
from tolbot.devices.select import mode_in_force
from tolbot.devices.tf32 import truncate

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def device(fresh_process):
    device = CpuDevice()
    device.configure("emulated-tf32")
    return device


def into(function):
    return lambda *args: function(*args, out=args[0].new_empty(0))


def in_place(method):
    return lambda bias, *args: method(bias.clone(), *args)


MATRICES, BATCHES, IMAGES = [(9, 16), (16, 7)], [(3, 9, 16), (3, 16, 7)], [(2, 4, 6, 6), (4, 4, 3, 3)]
# The function, the shapes of its multiplicands, and the shape of a bias that comes first.
PRODUCTS = {
    "mm": (torch.mm, MATRICES, None),
    "mm out": (into(torch.mm), MATRICES, None),
    "bmm": (torch.bmm, BATCHES, None),
    "bmm out": (into(torch.bmm), BATCHES, None),
    "einsum": (partial(torch.einsum, "bij,bjk->bik"), BATCHES, None),
    "addmm": (partial(torch.addmm, beta=2, alpha=0.5), MATRICES, (9, 7)),
    "addmm out": (into(torch.addmm), MATRICES, (9, 7)),
    "addmm_": (in_place(torch.Tensor.addmm_), MATRICES, (9, 7)),
    "addmm relu": (torch._addmm_activation, MATRICES, (7,)),
    "baddbmm": (torch.baddbmm, BATCHES, (3, 9, 7)),
    "baddbmm out": (into(torch.baddbmm), BATCHES, (3, 9, 7)),
    "baddbmm_": (in_place(torch.Tensor.baddbmm_), BATCHES, (3, 9, 7)),
    "addbmm": (torch.addbmm, BATCHES, (9, 7)),
    "addbmm out": (into(torch.addbmm), BATCHES, (9, 7)),
    "addbmm_": (in_place(torch.Tensor.addbmm_), BATCHES, (9, 7)),
    "linear": (lambda bias, x, weight: functional.linear(x, weight.T, bias), MATRICES, (7,)),
    "conv2d": (lambda bias, *args: functional.conv2d(*args, bias), IMAGES, (4,)),
    "conv_transpose2d": (lambda bias, *args: functional.conv_transpose2d(*args, bias), IMAGES, (4,)),
    "convolution out": (
        lambda *args: into(torch.ops.aten.convolution.out)(*args, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        IMAGES,
        None,
    ),
}


def is_exact(function, *operands):
    error = function(*operands) - function(*(operand.double() for operand in operands))
    return bool(error.abs().max() < 1e-4)


@pytest.mark.parametrize("name", PRODUCTS)
def test_multiplicands_are_truncated_and_biases_are_not(name):
    function, shapes, bias_shape = PRODUCTS[name]
    biases = [torch.randn(bias_shape)] if bias_shape else []
    multiplicands = [torch.randn(shape) for shape in shapes]

    actual = function(*biases, *multiplicands)

    expected = function(*(bias.double() for bias in biases), *(truncate(m).double() for m in multiplicands))
    assert_close(actual.double(), expected, atol=2e-5, rtol=0)
    assert not is_exact(function, *biases, *multiplicands)


@pytest.mark.parametrize("name", ["linear", "conv2d", "conv_transpose2d"])
def test_gradients_are_truncated_except_the_bias_gradient(name):
    function, shapes, bias_shape = PRODUCTS[name]
    leaves = [torch.randn(shape, requires_grad=True) for shape in (bias_shape, *shapes)]
    float64_leaves = [truncate(leaf).double().requires_grad_() for leaf in leaves]
    output = function(*leaves)
    upstream = torch.randn_like(output)

    actual = torch.autograd.grad(output, leaves, upstream)

    of_bias = torch.autograd.grad(function(*float64_leaves), float64_leaves[0], upstream.double())
    of_multiplicands = torch.autograd.grad(function(*float64_leaves), float64_leaves[1:], truncate(upstream).double())
    assert_close(actual, of_bias + of_multiplicands, atol=5e-5, rtol=0, check_dtype=False)


@pytest.mark.parametrize("mkldnn", [False, True])
@pytest.mark.parametrize(("matmul", "convolution"), [(False, False), (False, True), (True, False)])
def test_each_flag_governs_its_own_operators(device, monkeypatch, matmul, convolution, mkldnn):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", mkldnn)
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution

    assert is_exact(torch.mm, *map(torch.randn, MATRICES)) != matmul
    assert is_exact(functional.conv2d, *map(torch.randn, IMAGES)) != convolution
    assert device.reduced_precision() == (matmul, convolution)
    assert mode_in_force(device) == ("emulated-tf32" if matmul or convolution else "strict")


def test_strict_mode_removes_the_emulation(device):
    device.configure("strict")
    torch.backends.cuda.matmul.allow_tf32 = True

    assert is_exact(torch.mm, *map(torch.randn, MATRICES))


def test_an_error_is_pytorchs_own_and_leaves_the_emulation_on():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)

    assert not is_exact(torch.mm, *map(torch.randn, MATRICES))


def test_torch_compile_still_compiles_and_is_emulated():
    graphs = []
    operands = [torch.randn(shape) for shape in MATRICES]

    compiled = torch.compile(lambda a, b: a @ b, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

    assert torch.equal(compiled(*operands), torch.mm(*operands))
    assert len(graphs) == 1


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_a_traced_function_is_emulated_on_new_inputs(name):
    function, shapes, bias_shape = PRODUCTS[name]
    example, fresh = ([torch.randn(shape) for shape in (bias_shape, *shapes)] for _ in range(2))

    assert torch.equal(torch.jit.trace(function, example)(*fresh), function(*fresh))


# What an A100 gave in pytorch/pytorch#60451: mismatches of 288 at atol 0.005, and the greatest difference.
# Beside it are the medians from truncating the operands by hand.
@pytest.mark.parametrize(
    ("layout", "on_a100", "emulated"),
    [
        ({"padding": "same"}, (161, 0.0324), (168, 0.0315)),
        ({"padding": "same", "dilation": 2}, (111, 0.0247), (112, 0.0240)),
        ({"padding": "valid"}, (41, 0.0109), (66, 0.0139)),
    ],
)
def test_conv3d_weight_gradients_fail_as_on_an_a100(layout, on_a100, emulated):
    def weight_gradient(volume, upstream):
        weight = volume.new_zeros(4, 3, 2, 3, 4).requires_grad_()
        return torch.autograd.grad(functional.conv3d(volume, weight, **layout), weight, upstream)[0]

    shape = functional.conv3d(torch.zeros(2, 3, 6, 5, 4), torch.zeros(4, 3, 2, 3, 4), **layout).shape
    samples = [(torch.randn(2, 3, 6, 5, 4), torch.randn(shape)) for _ in range(30)]
    errors = [(weight_gradient(x, up) - weight_gradient(x.double(), up.double())).abs() for x, up in samples]

    mismatches = median(int((error > 0.005).sum()) for error in errors)
    greatest = median(float(error.max()) for error in errors)
    print(f"{layout}: {mismatches:g}/288, {greatest:.4f}")
    assert (mismatches, greatest) == pytest.approx(emulated, rel=0.15)
    assert (mismatches, greatest) == pytest.approx(on_a100, rel=0.75)
