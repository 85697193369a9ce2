"""Splits a pytest node id, such as `tests/test_ops.py::TestConv::test_grad[float16]`, into its parts."""

from typing import NamedTuple


class NodeId(NamedTuple):
    """A pytest node id. The examples on its properties are for the id in the module's docstring."""

    text: str

    @property
    def file(self) -> str:
        """Returns the path: `tests/test_ops.py`."""
        return self.text.partition("::")[0]

    @property
    def in_file(self) -> str:
        """Returns what follows the path: `TestConv::test_grad[float16]`. It is empty for the id of a whole file."""
        return self.text.partition("::")[2]

    @property
    def parameters(self) -> str:
        """Returns the bracketed part: `[float16]`. It is empty for a test without parameters."""
        return "".join(self.in_file.partition("[")[1:])

    @property
    def function(self) -> str:
        """Returns the id without its parameters: `tests/test_ops.py::TestConv::test_grad`."""
        return self.text.removesuffix(self.parameters)

    @property
    def names(self) -> list[str]:
        """Returns the names of the classes and the function: `["TestConv", "test_grad"]`."""
        return self.in_file.partition("[")[0].split("::")

    @property
    def function_name(self) -> str:
        """Returns the function's own name: `test_grad`."""
        return self.names[-1]
