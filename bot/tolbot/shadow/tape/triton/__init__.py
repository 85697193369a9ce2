"""Triton launches as kernels. Of these modules, only `launches` and `arguments` import without Triton."""
