"""Splits a pytest node id, such as `tests/test_ops.py::TestConv::test_grad[float16]`, into its parts."""


class NodeId(str):
    """A node id. The examples on its properties are for the one above."""

    __slots__ = ()

    @property
    def file(self) -> str:
        """`tests/test_ops.py`"""
        return self.partition("::")[0]

    @property
    def in_file(self) -> str:
        """`TestConv::test_grad[float16]`, or nothing for the id of a whole file."""
        return self.partition("::")[2]

    @property
    def parameters(self) -> str:
        """`[float16]`, or nothing for a test without parameters."""
        return "".join(self.in_file.partition("[")[1:])

    @property
    def function(self) -> str:
        """`tests/test_ops.py::TestConv::test_grad`"""
        return self[: len(self) - len(self.parameters)]

    @property
    def names(self) -> list[str]:
        """`["TestConv", "test_grad"]`"""
        return self.in_file.partition("[")[0].split("::")

    @property
    def function_name(self) -> str:
        """`test_grad`"""
        return self.names[-1]
