"""Triton launches as kernels. Of these modules, only `launches`, `arguments` and `targets` import without Triton."""
