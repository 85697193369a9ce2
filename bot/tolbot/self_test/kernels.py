"""The self-test's kernels. Each has a faulty version, and is compared with a float64 reference on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tolbot.model.device_specs import NPU

Function = Callable[..., Tensor]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Family(NamedTuple):
    """One operation to test: its input shapes, a correct kernel (`right`) and a faulty one (`wrong`)."""

    name: str
    shapes: Sequence[tuple[int, ...]]
    right: Function
    wrong: Function
    # The float64 reference on the CPU, if `right` itself cannot be used for that.
    reference: Function | None = None
    # Whether the gradient of the last input is compared too.
    backward: bool = True
    dtypes: Sequence[torch.dtype] = DTYPES


def _product(a: Tensor, b: Tensor, terms: int | None = None) -> Tensor:
    return a[..., :terms] @ b[..., :terms, :]


def _linear(x: Tensor, bias: Tensor, weight: Tensor, gain: float = 1.0) -> Tensor:
    return functional.linear(x * gain, weight, bias)


def _convolution(x: Tensor, weight: Tensor, edge: str = "constant") -> Tensor:
    return functional.conv2d(functional.pad(x, [1] * 4, edge), weight)


def _attention(key: Tensor, value: Tensor, query: Tensor, scale: float | None = None) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def _layer_norm(weight: Tensor, x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, eps=eps)


def _rms_norm(weight: Tensor, x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _batch_norm(weight: Tensor, bias: Tensor, x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, True, eps=eps)


def _softmax(x: Tensor, temperature: float = 1.0) -> Tensor:
    return (x / temperature).softmax(-1)


def _recurrent(network: Any, x: Tensor, *weights: Tensor, start: float = 0.0) -> Tensor:
    state = x.new_full((1, x.shape[1], weights[1].shape[1]), start)
    hidden = [state, state] if network is torch.lstm else state
    # No biases, one layer, no dropout, in training, one direction, time first.
    output: Tensor = network(x, hidden, [weight / 4 for weight in weights], False, 1, 0.0, True, False, False)[0]
    return output


def _dropout(x: Tensor, gain: float = 1.0) -> Tensor:
    torch.manual_seed(0)
    return functional.dropout(x, 0.25) * gain


def _masked(device: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes the reference for dropout, with the mask that this device draws for this dtype."""
    return x * (_dropout(torch.ones(x.shape, dtype=dtype, device=device)) != 0).cpu() / 0.75


def _block(x: Tensor, weight: Tensor, gain: float = 1.0) -> Tensor:
    return (x @ weight).relu() * gain + 1


@cache
def _compiled() -> Function:
    return torch.compile(_block, dynamic=False)


def eager_families(device: str) -> list[Family]:
    rows, images, heads = [(256,), (32, 256)], [(4, 16, 12, 12), (16, 16, 3, 3)], [(2, 2, 32, 64)] * 3
    lstm, gru = partial(_recurrent, torch.lstm), partial(_recurrent, torch.gru)
    # torch_npu has its own operators for these gradients, and they have no float64 implementation.
    rnn_backward = device != NPU.name
    return [
        Family("matmul", [(64, 256), (256, 64)], _product, partial(_product, terms=-1)),
        Family("batched matmul", [(4, 32, 64), (4, 64, 32)], _product, partial(_product, terms=-1)),
        Family("linear", [(32, 128), (64,), (64, 128)], _linear, partial(_linear, gain=1.03)),
        Family("convolution", images, _convolution, partial(_convolution, edge="reflect")),
        Family("attention", heads, _attention, partial(_attention, scale=60**-0.5)),
        Family("softmax", rows[1:], _softmax, partial(_softmax, temperature=1.03)),
        Family("layer norm", rows, _layer_norm, partial(_layer_norm, eps=0.05)),
        Family("RMS norm", rows, _rms_norm, partial(_rms_norm, eps=0.05)),
        Family("batch norm", [(16,), (16,), images[0]], _batch_norm, partial(_batch_norm, eps=0.05)),
        Family("LSTM", [(6, 8, 16), (64, 16), (64, 16)], lstm, partial(lstm, start=0.25), backward=rnn_backward),
        Family("GRU", [(6, 8, 16), (48, 16), (48, 16)], gru, partial(gru, start=0.25), backward=rnn_backward),
        *(
            Family(
                "dropout", rows[1:], _dropout, partial(_dropout, gain=0.75), partial(_masked, device, dtype=dtype)
            )._replace(dtypes=[dtype])
            for dtype in DTYPES
        ),
    ]


def compiled_family() -> Family:
    """Returns the family for `torch.compile`. Its fault is outside the graph, so one compile serves both kernels."""

    def run(x: Tensor, weight: Tensor, gain: float = 1.0) -> Tensor:
        return _compiled()(x, weight) * gain

    shapes = [(32, 128), (128, 32)]
    return Family("torch.compile", shapes, run, partial(run, gain=1.03), _block, backward=False, dtypes=DTYPES[:1])
