"""The rules of torch_npu's two comparators, for tensors and arrays."""

import unittest

import numpy
import torch


class TestCase(unittest.TestCase):
    precision = 1e-5

    def assertRtolEqual(self, x, y, prec=1e-4, prec16=1e-3, auto_trans_dtype=False, message=None):
        """Nearly all elements must be near absolutely, or nearly all relatively."""
        x, y = (value.detach().cpu().numpy() if torch.is_tensor(value) else value for value in (x, y))
        limit, tiny = (prec16, 6e-8) if x.dtype == numpy.float16 else (prec, 1e-9)
        gap = abs(x - y)
        relative = gap / (numpy.maximum(abs(x), abs(y)) + tiny)
        if min(numpy.count_nonzero(error > limit) for error in (gap, relative)) > x.size * limit:
            self.fail("result error")

    def assertEqual(self, x, y, prec=None, message="", allow_inf=False, exact_dtype=None):
        if isinstance(x, list | tuple):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertEqual(*pair, prec, message)
        elif torch.is_tensor(x):
            super().assertEqual(x.size(), y.size(), message)
            self.assertLessEqual((x - y.to(x)).abs().max(), self.precision if prec is None else prec, message)
        else:
            super().assertEqual(x, y, message)
