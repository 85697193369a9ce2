"""The base class of kernels whose inner steps are traced: Triton launches and compiled graphs."""

from abc import ABC, abstractmethod
from functools import cached_property

from tolbot.numerics.thresholds import TRACED_KERNEL_ULPS
from tolbot.shadow.tape.ops import Op, Ref, Traits
from tolbot.shadow.tape.trace import NoFloat64Error, Trace


class TracedKernel(ABC):
    """A kernel that is traced when it is first needed."""

    name: str
    traits = Traits()

    @property
    def trace(self) -> Trace:
        if isinstance(self._trace_or_error, str):
            raise NoFloat64Error(self._trace_or_error)
        return self._trace_or_error

    @property
    def caveat(self) -> str | None:
        return None

    def inner_ulps(self, op: Op, output: Ref) -> float:
        return TRACED_KERNEL_ULPS

    @cached_property
    def _trace_or_error(self) -> Trace | str:
        """Returns the trace, or the reason why tracing failed, so that a failure is cached too."""
        try:
            return self._build_trace()
        except NoFloat64Error as error:
            return str(error)
        except Exception as error:  # It runs the user's code, and private parts of a compiler.
            return f"tracing it failed ({type(error).__name__}: {str(error)[:120]})"

    @abstractmethod
    def _build_trace(self) -> Trace: ...
