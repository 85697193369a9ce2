"""Reference implementations of the operators that the CPU lacks, or lacks in float64.

Each is called with keyword arguments, under the names in the operator's schema.
"""

from collections.abc import Mapping
from typing import Any

from tolbot.shadow.tape.kernels.reference_ops import attention, elementwise, matmul_conv, norms, recurrent
from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp

_REFERENCE_OPS = attention.FORMS | elementwise.FORMS | norms.FORMS | matmul_conv.FORMS | recurrent.FORMS
_SAVED_ARGUMENTS = elementwise.KEPT | norms.KEPT | recurrent.KEPT


def reference_op(name: str, overload: str) -> ReferenceOp | None:
    """Returns the reference op for an operator's base name and overload, if any. Quantized overloads have none."""
    return (
        None
        if overload == "quantized"
        else _REFERENCE_OPS.get(f"{name}.{overload.removesuffix('_out')}", _REFERENCE_OPS.get(name))
    )


def kept_from(name: str, arguments: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """Returns the extra arguments that a reference op needs from the real call, such as the mask that it drew."""
    return _SAVED_ARGUMENTS[name](arguments, result) if name in _SAVED_ARGUMENTS else {}
