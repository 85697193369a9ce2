"""Float64 forms of the operators that the CPU lacks, or lacks in float64. Each takes its schema's names."""

from collections.abc import Mapping
from typing import Any

from tolbot.shadow.tape.kernels.reference_ops import attention, elementwise, matmul_conv, norms, recurrent
from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp

_FORMS = attention.FORMS | elementwise.FORMS | norms.FORMS | matmul_conv.FORMS | recurrent.FORMS
_KEPT = elementwise.KEPT | norms.KEPT | recurrent.KEPT


def reference_op(name: str, overload: str) -> ReferenceOp | None:
    """For an operator's base name. Forms for quantized operands are left out."""
    return None if overload == "quantized" else _FORMS.get(f"{name}.{overload.removesuffix('_out')}", _FORMS.get(name))


def kept_from(name: str, arguments: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """Further arguments that only the real call can give its form, such as the mask that it drew."""
    return _KEPT[name](arguments, result) if name in _KEPT else {}
