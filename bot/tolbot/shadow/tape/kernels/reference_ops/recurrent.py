"""Reference ops for whole RNNs, as cuDNN, MIOpen, oneDNN and torch_npu run them, and for CUDA's fused cells."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, SaveArguments, gradients
from tolbot.shadow.tape.trace import NoFloat64Error

_aten = torch.ops.aten
# Indexed by the `mode` argument of the cuDNN and MIOpen operators.
_NETWORKS = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def _aten_rnn(name: str, **arguments: Any) -> Any:
    """Runs ATen's own `lstm`, `gru`, `rnn_tanh` or `rnn_relu`, unless dropout applies."""
    if arguments["train"] and arguments["dropout"] and arguments["num_layers"] > 1:
        raise NoFloat64Error("its dropout is on, and the random mask is not available")
    return getattr(_aten, name)(**arguments | {"dropout": 0.0})


def _network(input: Tensor, hx: Tensor, cx: Tensor | None, weight: Sequence[Tensor], **options: Any) -> Any:
    """Implements `_cudnn_rnn` and `miopen_rnn`."""
    name, lengths = _NETWORKS[options["mode"]], options["batch_sizes"]
    packed = {"data": input, "batch_sizes": torch.tensor(lengths, dtype=torch.int64, device="cpu")}
    return _aten_rnn(
        name,
        **packed if lengths else {"input": input, "batch_first": options["batch_first"]},
        **{key: options[key] for key in ("num_layers", "dropout", "train", "bidirectional")},
        hx=[hx, cx] if name == "lstm" else hx,
        params=weight,
        # Each layer has two matrices, perhaps two biases, and perhaps a projection.
        has_biases=options["weight_stride0"] >= 4,
    )


def _network_backward(input: Tensor, hx: Tensor, cx: Tensor | None, weight: Sequence[Tensor], **options: Any) -> Any:
    grad_outputs = [options[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    return gradients(
        lambda x, h, c, *weights: _network(x, h, c, weights, **options), [input, hx, cx, *weight], grad_outputs
    )


def _flattened(weight_arr: Sequence[Tensor], length: int, places: Sequence[Any], **_: Any) -> Tensor:
    """Copies the weights into one flat buffer, at the strides and offsets that the real call chose."""
    flat = weight_arr[0].new_zeros(length)
    for weight, (stride, offset) in zip(weight_arr, places, strict=True):
        flat.as_strided(weight.shape, stride, offset).copy_(weight)
    return flat


def _save_weight_layout(given: Mapping[str, Any], flat: Tensor) -> dict[str, Any]:
    """Saves where each weight lies in the flat buffer. The real call has turned the weights into views of it."""
    return {"length": len(flat), "places": [(w.stride(), w.storage_offset()) for w in given["weight_arr"]]}


def _layer(options: Mapping[str, Any], input: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Runs one direction of one layer of oneDNN's LSTM. Without biases, the bias arguments hold placeholders."""
    *weights, h, c = tensors
    state = [x.reshape(1, *x.shape[-2:]) for x in (h, c)]
    biased, backwards = options["has_biases"], [0] * options["reverse"]
    output, *last = torch.lstm(input.flip(backwards), state, weights[: 2 + 2 * biased], biased, 1, 0.0, *[False] * 3)
    return [output.flip(backwards), *(x.view(h.shape) for x in last)]


def _layer_forward(**given: Any) -> Any:
    return _layer(given, *(given[name] for name in ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")))


def _layer_backward(**given: Any) -> Any:
    inputs = [given[name] for name in ("input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")]
    grads = gradients(partial(_layer, given), inputs, [given[name] for name in ("grad_output", "grad_hy", "grad_cy")])
    return grads if given["has_biases"] else [*grads[:3], None, None, *grads[5:]]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, **biases: Tensor | None) -> Any:
    gates = _biased(input_gates, biases.get("input_bias")) + _biased(hidden_gates, biases.get("hidden_bias"))
    ingate, forgetgate, cellgate, outgate = (
        x.tanh() if i == 2 else x.sigmoid() for i, x in enumerate(gates.chunk(4, 1))
    )
    cy = forgetgate * cx + ingate * cellgate
    return outgate * cy.tanh(), cy, torch.cat([ingate, forgetgate, cellgate, outgate], 1)


def _lstm_cell_backward(cx: Tensor, cy: Tensor, workspace: Tensor, **given: Any) -> Any:
    grad_h, grad_c = (torch.zeros_like(cy) if given[name] is None else given[name] for name in ("grad_hy", "grad_cy"))
    ingate, forgetgate, cellgate, outgate = workspace.chunk(4, 1)
    grad_c = grad_c + grad_h * outgate * (1 - cy.tanh() ** 2)
    gates = torch.cat(
        [
            grad_c * cellgate * ingate * (1 - ingate),
            grad_c * cx * forgetgate * (1 - forgetgate),
            grad_c * ingate * (1 - cellgate**2),
            grad_h * cy.tanh() * outgate * (1 - outgate),
        ],
        1,
    )
    return gates, grad_c * forgetgate, gates.sum(0)


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, **biases: Tensor | None) -> Any:
    from_input = _biased(input_gates, biases.get("input_bias")).chunk(3, 1)
    from_hidden = _biased(hidden_gates, biases.get("hidden_bias")).chunk(3, 1)
    reset, update = (from_input[0] + from_hidden[0]).sigmoid(), (from_input[1] + from_hidden[1]).sigmoid()
    new = (from_input[2] + reset * from_hidden[2]).tanh()
    return new.lerp(hx, update), torch.cat([reset, update, new, hx, from_hidden[2]], 1)


def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, update, new, hx, hidden_new = workspace.chunk(5, 1)
    grad_new = grad_hy * (1 - update) * (1 - new**2)
    shared = grad_new * hidden_new * reset * (1 - reset), grad_hy * (hx - new) * update * (1 - update)
    grad_input, grad_hidden = torch.cat([*shared, grad_new], 1), torch.cat([*shared, grad_new * reset], 1)
    return grad_input, grad_hidden, grad_hy * update, grad_input.sum(0), grad_hidden.sum(0)


REFERENCE_OPS: dict[str, ReferenceOp] = {
    **{name: partial(_aten_rnn, name) for name in _NETWORKS},
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), _network),
    **dict.fromkeys(("_cudnn_rnn_backward", "miopen_rnn_backward"), _network_backward),
    "_cudnn_rnn_flatten_weight": _flattened,
    "mkldnn_rnn_layer": _layer_forward,
    "mkldnn_rnn_layer_backward": _layer_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
SAVED_ARGUMENTS: dict[str, SaveArguments] = {"_cudnn_rnn_flatten_weight": _save_weight_layout}
