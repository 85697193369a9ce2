"""Recurrent networks: whole, as cuDNN, MIOpen, oneDNN and torch_npu run them, and CUDA's fused cells."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tolbot.shadow.tape.kernels.reference_ops.common import Keep, ReferenceOp, gradients
from tolbot.shadow.tape.trace import NoFloat64Error

_aten = torch.ops.aten
# In the order of the libraries' `mode`.
_NETWORKS = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def _whole(name: str, **arguments: Any) -> Any:
    if arguments["train"] and arguments["dropout"] and arguments["num_layers"] > 1:
        raise NoFloat64Error("its dropout is on, and draws a mask that it does not show")
    return getattr(_aten, name)(**arguments | {"dropout": 0.0})


def _network(input: Tensor, hx: Tensor, cx: Tensor | None, weight: Sequence[Tensor], **options: Any) -> Any:
    name, lengths = _NETWORKS[options["mode"]], options["batch_sizes"]
    packed = {"data": input, "batch_sizes": torch.tensor(lengths, dtype=torch.int64, device="cpu")}
    return _whole(
        name,
        **packed if lengths else {"input": input, "batch_first": options["batch_first"]},
        **{key: options[key] for key in ("num_layers", "dropout", "train", "bidirectional")},
        hx=[hx, cx] if name == "lstm" else hx,
        params=weight,
        # Each layer has two matrices, perhaps two biases, and perhaps a projection.
        has_biases=options["weight_stride0"] >= 4,
    )


def _network_backward(input: Tensor, hx: Tensor, cx: Tensor | None, weight: Sequence[Tensor], **options: Any) -> Any:
    given = [options[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    return gradients(lambda x, h, c, *weights: _network(x, h, c, weights, **options), [input, hx, cx, *weight], given)


def _flattened(weight_arr: Sequence[Tensor], length: int, places: Sequence[Any], **_: Any) -> Tensor:
    flat = weight_arr[0].new_zeros(length)
    for weight, (stride, offset) in zip(weight_arr, places, strict=True):
        flat.as_strided(weight.shape, stride, offset).copy_(weight)
    return flat


def _places(given: Mapping[str, Any], flat: Tensor) -> dict[str, Any]:
    """The real call has turned the weights into views of its result."""
    return {"length": len(flat), "places": [(w.stride(), w.storage_offset()) for w in given["weight_arr"]]}


def _layer(options: Mapping[str, Any], input: Tensor, *tensors: Tensor) -> list[Tensor]:
    """oneDNN's LSTM, in one direction. Without biases, their places hold filler."""
    *weights, h, c = tensors
    state = [x.reshape(1, *x.shape[-2:]) for x in (h, c)]
    biased, backwards = options["has_biases"], [0] * options["reverse"]
    output, *last = torch.lstm(input.flip(backwards), state, weights[: 2 + 2 * biased], biased, 1, 0.0, *[False] * 3)
    return [output.flip(backwards), *(x.view(h.shape) for x in last)]


def _layer_forward(**given: Any) -> Any:
    return _layer(given, *(given[name] for name in ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")))


def _layer_backward(**given: Any) -> Any:
    inputs = [given[name] for name in ("input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")]
    found = gradients(partial(_layer, given), inputs, [given[name] for name in ("grad_output", "grad_hy", "grad_cy")])
    return found if given["has_biases"] else [*found[:3], None, None, *found[5:]]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, **biases: Tensor | None) -> Any:
    gates = _biased(input_gates, biases.get("input_bias")) + _biased(hidden_gates, biases.get("hidden_bias"))
    enter, keep, new, show = (x.tanh() if i == 2 else x.sigmoid() for i, x in enumerate(gates.chunk(4, 1)))
    cy = keep * cx + enter * new
    return show * cy.tanh(), cy, torch.cat([enter, keep, new, show], 1)


def _lstm_cell_backward(cx: Tensor, cy: Tensor, workspace: Tensor, **given: Any) -> Any:
    of_h, of_c = (torch.zeros_like(cy) if given[name] is None else given[name] for name in ("grad_hy", "grad_cy"))
    enter, keep, new, show = workspace.chunk(4, 1)
    of_c = of_c + of_h * show * (1 - cy.tanh() ** 2)
    gates = torch.cat(
        [
            of_c * new * enter * (1 - enter),
            of_c * cx * keep * (1 - keep),
            of_c * enter * (1 - new**2),
            of_h * cy.tanh() * show * (1 - show),
        ],
        1,
    )
    return gates, of_c * keep, gates.sum(0)


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, **biases: Tensor | None) -> Any:
    fed = _biased(input_gates, biases.get("input_bias")).chunk(3, 1)
    held = _biased(hidden_gates, biases.get("hidden_bias")).chunk(3, 1)
    reset, keep = (fed[0] + held[0]).sigmoid(), (fed[1] + held[1]).sigmoid()
    new = (fed[2] + reset * held[2]).tanh()
    return new.lerp(hx, keep), torch.cat([reset, keep, new, hx, held[2]], 1)


def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, keep, new, hx, held = workspace.chunk(5, 1)
    of_new = grad_hy * (1 - keep) * (1 - new**2)
    shared = of_new * held * reset * (1 - reset), grad_hy * (hx - new) * keep * (1 - keep)
    of_input, of_hidden = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_input, of_hidden, grad_hy * keep, of_input.sum(0), of_hidden.sum(0)


FORMS: dict[str, ReferenceOp] = {
    **{name: partial(_whole, name) for name in _NETWORKS},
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
KEPT: dict[str, Keep] = {"_cudnn_rnn_flatten_weight": _places}
