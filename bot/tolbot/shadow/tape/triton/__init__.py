"""Triton launches as kernels. Only `launches` may be imported where Triton is absent."""
