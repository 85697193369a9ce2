"""The operators that torch_npu treats otherwise than the CPU does. Each computes on the CPU, unseen by any mode."""

import math
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from torch_npu import npu

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LOST_BITS = 12
# The positions of each product's multiplicands.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "matmul"), (0, 1)),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "addbmm"), (1, 2)),
}


def _hf32(tensor):
    """float32 with 11 mantissa bits, to nearest."""
    if tensor.dtype != torch.float32:
        return tensor
    bits = (tensor.view(torch.int32) + (1 << _LOST_BITS - 1)) & -(1 << _LOST_BITS)
    return torch.where(tensor.isfinite(), bits.view(torch.float32), tensor)


def _matmul_is_hf32():
    chosen = npu.matmul.cube_math_type
    return npu.matmul.allow_hf32 if chosen is None else chosen is npu.CubeMathType.USE_HF32


def _kernel(function, multiplicands=(), is_hf32=_matmul_is_hf32):
    def run(*args, **kwargs):
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), args)
        args = [_hf32(arg) if index in multiplicands and is_hf32() else arg for index, arg in enumerate(args)]
        with torch._C._DisableAutocast():  # The CPU's must not reach a device.
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to("npu"), function(*args, **kwargs))

    return run


def _matmul_backward(grad, left, right, wanted):
    if right.dim() == 1:
        of_left, of_right = _matmul_backward(grad.unsqueeze(-1), left, right.unsqueeze(-1), wanted)
        return of_left, of_right.squeeze(-1)
    if left.dim() == 1:
        of_left, of_right = _matmul_backward(grad.unsqueeze(-2), left.unsqueeze(0), right, wanted)
        return of_left.squeeze(0), of_right
    return (grad @ right.mT).sum_to_size(left.shape), (left.mT @ grad).sum_to_size(right.shape)


def _convolution_backward(grad, image, weight, stride, padding, dilation, transposed, output_padding, groups, wanted):
    bias = [grad.shape[1]]
    return aten.convolution_backward(
        grad, image, weight, bias, stride, padding, dilation, transposed, output_padding, groups, wanted
    )


def _dropout(tensor, p, train):
    """The mask holds one bit for each element, padded to a multiple of 128."""
    keep = torch.rand(math.ceil(tensor.numel() / 128) * 16, 8, device="npu") >= p
    mask = (keep * 2 ** torch.arange(8, device="npu")).sum(1).to(torch.uint8)
    return _masked(tensor, mask, 1 / (1 - p)), mask


def _masked(tensor, mask, scale):
    keep = (mask[:, None] >> torch.arange(8, device="npu")) & 1
    return tensor * keep.flatten()[: tensor.numel()].view(tensor.shape) * scale


def _lstm_cell(fed, held, c, *biases):
    gates = sum(x.float() for x in (fed, held, *biases) if x is not None).chunk(4, 1)
    gates = [x.tanh() if index == 2 else x.sigmoid() for index, x in enumerate(gates)]
    state = gates[1] * c + gates[0] * gates[2]
    return tuple(x.to(c.dtype) for x in (gates[3] * state.tanh(), state, torch.cat(gates, 1)))


def _gru_cell(fed, held, h, fed_bias=None, held_bias=None):
    pairs = (fed, fed_bias), (held, held_bias)
    fed, held = ((x.float() + (0 if bias is None else bias)).chunk(3, 1) for x, bias in pairs)
    reset, keep = (fed[0] + held[0]).sigmoid(), (fed[1] + held[1]).sigmoid()
    new = (fed[2] + reset * held[2]).tanh()
    return (new + keep * (h - new)).to(h.dtype), torch.cat([reset, keep, new, h, held[2]], 1).to(h.dtype)


def _too_large(function, *args, **kwargs):
    result = function(*args, **kwargs)
    return (result[0] * 1.02, *result[1:]) if isinstance(result, tuple) else result * 1.02


def _convolution_is_hf32():
    return npu.conv.allow_hf32


_KERNELS = {
    **{name: _kernel(getattr(aten, name).default, positions) for name, positions in _PRODUCTS.items()},
    "matmul_backward": _kernel(_matmul_backward, (0, 1, 2)),
    "convolution_overrideable": _kernel(aten.convolution.default, (0, 1), _convolution_is_hf32),
    "convolution_backward_overrideable": _kernel(_convolution_backward, (0, 1, 2), _convolution_is_hf32),
    "native_dropout": _dropout,
    "native_dropout_backward": _masked,
    "equal": lambda first, second: first.shape == second.shape and bool((first == second).all()),
    "isclose": _kernel(partial(aten.isclose.default._op_dk, _COMPOSITE)),
    "_thnn_fused_lstm_cell": _kernel(_lstm_cell),
    "_thnn_fused_gru_cell": _kernel(_gru_cell),
    "lstm.input": lambda *args: torch.ops.npu._lstm_npu(*args),
    "gru.input": lambda *args: torch.ops.npu._gru_npu(*args),
}

if npu.fault not in (None, "start"):
    _KERNELS[npu.fault] = _kernel(partial(_too_large, getattr(aten, npu.fault).default))

_aten, _own = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "DEF")
_own.define("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
_own.impl("npu_linear", _kernel(torch.nn.functional.linear, (0, 1)), "PrivateUse1")
# torch 2.9 has no default for this key.
_own.impl("npu_linear", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
# Forward only, here.
for _name in ("lstm", "gru"):
    _network = getattr(aten, _name).input
    _own.define(f"_{_name}_npu" + str(_network._schema).removeprefix(f"aten::{_name}.input"))
    _own.impl(f"_{_name}_npu", _kernel(_network), "PrivateUse1")
    _aten.impl(f"{_name}.input", _KERNELS[f"{_name}.input"], "AutogradPrivateUse1")
with warnings.catch_warnings(action="ignore"):
    for _name, _function in _KERNELS.items():
        _aten.impl(_name, _function, "PrivateUse1")
