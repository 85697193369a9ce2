"""Reference implementations of the operators that the CPU lacks, or lacks in float64.

Each is called with keyword arguments, under the names in the operator's schema.
"""

from collections.abc import Mapping
from typing import Any

from tolbot.shadow.tape.kernels.reference_ops import attention, elementwise, matmul_conv, norms, recurrent
from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp

_REFERENCE_OPS = (
    attention.REFERENCE_OPS
    | elementwise.REFERENCE_OPS
    | norms.REFERENCE_OPS
    | matmul_conv.REFERENCE_OPS
    | recurrent.REFERENCE_OPS
)
_SAVED_ARGUMENTS = elementwise.SAVED_ARGUMENTS | norms.SAVED_ARGUMENTS | recurrent.SAVED_ARGUMENTS


def reference_op(name: str, overload: str) -> ReferenceOp | None:
    """Returns the reference op for an operator's base name and overload, if any. Quantized overloads have none."""
    return (
        None
        if overload == "quantized"
        else _REFERENCE_OPS.get(f"{name}.{overload.removesuffix('_out')}", _REFERENCE_OPS.get(name))
    )


def saved_arguments(name: str, arguments: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """Returns the extra arguments that a reference op needs from the real call, such as the mask that it drew."""
    return _SAVED_ARGUMENTS[name](arguments, result) if name in _SAVED_ARGUMENTS else {}
