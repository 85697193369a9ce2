"""A builder for Triton's interpreter that records a trace. Types stay as declared, but each float is held in float64.

Integer arithmetic runs as usual and leaves no step, unless it derives from floats. A float that the interpreter makes
in a way that is unknown here has no step either, and makes tracing fail when it is used.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tolbot.shadow.tape.call_site import user_frame
from tolbot.shadow.tape.kernels.aten import ulps_of_a_sum
from tolbot.shadow.tape.trace import Node, NoFloat64Error, Trace, evaluate_as_declared
from tolbot.shadow.tape.triton.targets import Target

Function = Callable[..., Any]
# Triton's front end. `tracing` gives it its builder.
SEMANTIC = TritonSemantic(None)
FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
# Keyed by the name of numpy's function. These are correctly rounded; a GPU's division is not.
_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "fmod"}
_EXACT = {"negative", "minimum", "maximum", "fmin", "fmax", "absolute"}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "not_equal", "equal", "isnan", "isinf", "isfinite"}
_DISCRETE = {"floor", "ceil", "round", "trunc"}
_IN_ATEN = {"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "absolute": "abs"}
_IN_TORCH = {
    "equal": torch.eq,
    "bitwise_and": torch.logical_and,
    "bitwise_or": torch.logical_or,
    "bitwise_xor": torch.logical_xor,
}
# The unpatched method: the recorder replaces `Tensor.numpy` to see what a test exports to numpy.
to_numpy = torch._C.TensorBase.numpy
# Processing this many elements costs as much as the overhead of one step.
_ELEMENTS_PER_STEP = 4000


def dtype_of(declared: Any) -> torch.dtype | None:
    """Returns the torch dtype for a Triton floating-point type, or None for any other type."""
    if not declared.scalar.is_floating():
        return None
    if declared.scalar.name not in FLOATS:
        raise NoFloat64Error(f"it uses {declared.scalar.name}, which PyTorch lacks")
    return FLOATS[declared.scalar.name]


def is_traced(*handles: Any) -> bool:
    """Returns whether any of these interpreter values is a float or derives from one."""
    return any("node" in handle.attr or handle.data.dtype.kind == "f" for handle in handles)


def one_ulp(dtype: torch.dtype | None) -> float:
    """Returns the epsilon of the precision in which elementary functions work: float32, unless `dtype` is float64."""
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


class ArithmeticBuilder(InterpreterBuilder):  # type: ignore[misc]
    """The part of the tracing builder that handles arithmetic, casts and reshaping."""

    def __init__(self, trace: Trace, target: Target, most_work: float) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(
            self.options, sanitize_overflow=False, max_num_imprecise_acc_default=target.max_num_imprecise_acc
        )
        self.trace, self.target, self._most_work = trace, target, most_work

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            raise NoFloat64Error(f"it uses Triton's `{name.removeprefix('create_')}` operation")
        raise AttributeError(name)

    def spend(self, elements: int) -> None:
        """Counts the work of one step, and raises `NoFloat64Error` beyond the limit.

        It counts work and not time, so that a verdict doesn't depend on the machine.
        """
        self.trace.work += 1 + elements / _ELEMENTS_PER_STEP
        if self.trace.work > self._most_work:
            raise NoFloat64Error("one of its programs runs too long to trace")

    def step(self, function: Function, operands: Sequence[Node], **traits: Any) -> Node:
        """Appends a node to the trace, at the kernel's current source line, without evaluating it."""
        frame = user_frame()
        place = (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) if frame else ("", 0, 0)
        self.trace.nodes.append(Node(function, tuple(operands), *place, **traits))
        return self.trace.nodes[-1]

    def emit(
        self, function: Function, handles: Sequence[Any], declared: Any, rounds: bool = True, **traits: Any
    ) -> Any:
        """Appends and evaluates one step, and returns its result's handle. A computed integer or mask is a decision."""
        nodes, values = zip(*map(self.traced, handles), strict=True) if handles else ((), ())
        dtype, decides = dtype_of(declared), traits.pop("decides", False)
        node = self.step(function, nodes, dtype=dtype if rounds else None, **traits)
        value = evaluate_as_declared(node, values)
        if decides or (dtype is None and rounds):
            node.decision = value = value.to(torch.bool if declared.scalar.is_int1() else torch.float64)
        return self.handle(node, value, declared)

    def handle(self, node: Node, value: torch.Tensor, declared: Any) -> Any:
        """Wraps a node and its value in a `TensorHandle` for the interpreter."""
        self.spend(value.numel())
        data = to_numpy(value)
        if not declared.scalar.is_floating():
            data = data.astype(numpy_dtype(declared))
        return TensorHandle(data, declared.scalar, {"node": node, "value": value})

    def traced(self, handle: Any) -> tuple[Node, torch.Tensor]:
        """Returns a handle's node and value. An untraced integer or mask becomes a constant step."""
        if "node" in handle.attr:
            return handle.attr["node"], handle.attr["value"]
        if handle.data.dtype.kind == "f":
            raise NoFloat64Error("it uses a Triton operation that tolbot doesn't support")
        value = torch.from_numpy(np.array(handle.data, bool if handle.data.dtype == bool else np.float64))
        return self.step(lambda: value, ()), value

    def steer(self, *handles: Any) -> None:
        """Marks values that feed a branch, an address or untraced integer arithmetic, and so must not change."""
        for handle in handles:
            if node := handle.attr.get("node"):
                self.step(lambda x: x, [node], decision=handle.attr["value"], steers=True)

    def constant(self, declared: Any, value: Any) -> Any:
        tensor = torch.from_numpy(np.array(value, np.float64, ndmin=1))
        return self.emit(lambda: tensor, (), declared, literal=float(value) if np.ndim(value) == 0 else None)

    get_fp16, get_bf16 = partialmethod(constant, tl.float16), partialmethod(constant, tl.bfloat16)
    get_fp32, get_fp64 = partialmethod(constant, tl.float32), partialmethod(constant, tl.float64)

    def get_null_value(self, declared: Any) -> Any:
        return self.constant(declared, 0.0) if declared.scalar.is_floating() else super().get_null_value(declared)

    def elementwise(self, name: str, *handles: Any) -> Any:
        """Traces an elementwise function, given its name in torch or in numpy."""
        declared = tl.int1 if name in _COMPARISONS else handles[0].dtype
        if name in ("fmin", "fmax") and not any(np.isnan(handle.data).any() for handle in handles):
            name = {"fmin": "minimum", "fmax": "maximum"}[name]  # Propagate the NaN that marks an unknown value.
        function = _IN_TORCH.get(name) or getattr(torch, name, None) or getattr(torch.special, name)
        if name == "add" and any(_is_rounding_constant(handle) for handle in handles):
            return self.emit(lambda a, b: (a + b).round(), handles, declared, decides=True)
        if name in _EXACT and declared.is_floating():
            return self.emit(function, handles, declared, rounds=False, name=_IN_ATEN.get(name, name))
        jitter = 0.0 if name in _CORRECTLY_ROUNDED else one_ulp(dtype_of(declared))
        traits: dict[str, Any] = {"jitter": jitter, "adds": name in ("add", "subtract"), "decides": name in _DISCRETE}
        traits |= {"periodic": name in ("sin", "cos", "tan"), "name": _IN_ATEN.get(name, name)}
        return self.emit(function, handles, declared, **traits)

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        name, both_masks = op.__name__, lhs.data.dtype == rhs.data.dtype == bool
        if is_traced(lhs, rhs):
            if both_masks and name.startswith("bitwise"):
                return self.emit(_IN_TORCH[name], (lhs, rhs), tl.int1)
            if lhs.data.dtype.kind == "f" or (not both_masks and name in _CORRECTLY_ROUNDED | _EXACT | _COMPARISONS):
                return self.elementwise(name, lhs, rhs)
            self.steer(lhs, rhs)
        result = super().binary_op(lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if name in _COMPARISONS else result

    create_minnumf, create_maxnumf = partialmethod(elementwise, "fmin"), partialmethod(elementwise, "fmax")

    def unary_op(self, arg: Any, op: Any) -> Any:
        return self.elementwise(op.__name__, arg) if is_traced(arg) else super().unary_op(arg, op)

    def ternary_op(self, lhs: Any, rhs: Any, other: Any, op: Any) -> Any:
        if not is_traced(lhs, rhs, other):
            return super().ternary_op(lhs, rhs, other, op)
        function = (lambda mask, a, b: torch.where(mask.bool(), a, b)) if op is np.where else torch.clamp
        return self.emit(function, (lhs, rhs, other), other.dtype, rounds=False, name=op.__name__)

    create_fabs, create_erf = partialmethod(elementwise, "absolute"), partialmethod(elementwise, "erf")
    create_rsqrt = partialmethod(elementwise, "rsqrt")

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.emit(lambda a, b, c: a * b + c, (x, y, z), z.dtype, adds=True, name="fma")

    def summing_jitter(self, declared: Any, terms: int) -> float:
        """Returns the relative error that a correct sum of this many terms may have in the declared type."""
        dtype = dtype_of(declared)
        return torch.finfo(dtype).eps * ulps_of_a_sum(terms) if dtype else 0.0

    def cast_impl(self, source: Any, to: Any, *_: Any) -> Any:
        if not is_traced(source) and not to.scalar.is_floating():
            return super().cast_impl(source, to)
        if not to.scalar.is_floating():
            return self.emit(lambda x: x.double().trunc(), [source], to)
        result = self.emit(torch.Tensor.double, [source], to, casts=True)
        node, exact = result.attr["node"], source.data
        node.literal = node.operands[0].literal
        if exact.size > 1 and node.dtype.itemsize < 4 and not np.array_equal(result.data, exact):
            node.lost_integers = bool((exact == np.rint(exact)).all())
        return result

    create_fp_to_fp = cast_impl

    def create_bitcast(self, source: Any, to: Any) -> Any:
        was, dtype = source.dtype.scalar, dtype_of(to)
        if was == to.scalar:
            return source
        if is_traced(source) and (dtype or was.is_floating()):
            raise NoFloat64Error(f"it reads the bits of {was} as {to.scalar}")
        self.steer(source)
        if dtype is None:
            return super().create_bitcast(source, to)
        bits = torch.from_numpy(np.array(source.data).view(f"i{dtype.itemsize}"))
        return self.constant(to, to_numpy(bits.view(dtype).double()))

    def move(self, function: Function, *handles: Any) -> Any:
        """Traces a step that only rearranges values, and so doesn't round."""
        result = self.emit(function, handles, handles[0].dtype, rounds=False)
        result.attr["node"].literal = result.attr["node"].operands[0].literal if len(handles) == 1 else None
        return result

    def create_split(self, value: Any) -> Any:
        if not is_traced(value):
            return super().create_split(value)
        return self.move(lambda x: x[..., 0], value), self.move(lambda x: x[..., 1], value)

    def create_splat(self, declared: Any, value: Any) -> Any:
        if not is_traced(value):
            return super().create_splat(declared, value)
        shape = _ints(declared.shape)
        return self.move(lambda x: x.reshape(-1)[0].expand(shape), value)


def numpy_dtype(declared: Any) -> Any:
    return bool if declared.scalar.is_int1() else declared.scalar.name


def _ints(sizes: Any) -> tuple[int, ...]:
    """Converts sizes, which may be `constexpr`s, to ints."""
    return tuple(int(unwrap(size)) for size in sizes)


def _is_rounding_constant(handle: Any) -> bool:
    """Returns whether this is the literal 2²³ or 1.5 × 2²³, which kernels add and subtract to round to an integer."""
    literal = handle.attr["node"].literal if "node" in handle.attr else None
    return literal is not None and handle.dtype.is_fp32() and math.ldexp(abs(literal), -23) in (1, 1.5)


def _override_move(name: str, operands: int, function: Function) -> None:
    """Overrides a builder method that only rearranges values.

    `function` takes `operands` tensors, and then the method's other arguments.
    """

    def method(builder: ArithmeticBuilder, *args: Any) -> Any:
        handles, options = args[:operands], args[operands:]
        if not is_traced(*handles):
            return getattr(InterpreterBuilder, name)(builder, *args)
        return builder.move(lambda *values: function(*values, *options), *handles)

    setattr(ArithmeticBuilder, name, method)


def _override_steering(name: str) -> None:
    """Overrides an integer builder method to run untraced, and to mark its operands with `steer`."""

    def method(builder: ArithmeticBuilder, *args: Any) -> Any:
        builder.steer(*(arg for arg in args if isinstance(arg, TensorHandle)))
        return getattr(InterpreterBuilder, name)(builder, *args)

    setattr(ArithmeticBuilder, name, method)


_override_move("create_reshape", 1, lambda x, shape, _: x.reshape(_ints(shape)))
_override_move("create_trans", 1, lambda x, order: x.permute(_ints(order)))
_override_move("create_expand_dims", 1, torch.unsqueeze)
_override_move("create_broadcast", 1, lambda x, shape: x.expand(_ints(shape)))
_override_move("create_unsplat", 1, lambda x: x.reshape(-1)[:1])
_override_move("create_cat", 2, lambda x, y: torch.cat([x, y]))
_override_move("create_join", 2, lambda x, y: torch.stack([x, y], -1))
_override_move("create_gather", 2, lambda x, indices, axis: x.take_along_dim(indices.long(), axis))
for _name in ("create_addptr", "create_idiv", "create_ashr", "create_umulhi", "create_histogram"):
    _override_steering(_name)
