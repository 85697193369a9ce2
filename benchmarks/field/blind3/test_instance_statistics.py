"""Variance taken as the mean square less the squared mean cancels on offset inputs.

https://github.com/google/objax/issues/182
"""

import numpy as np
import torch


def channel_std(x, one_pass):
    mean = x.mean(-1, keepdim=True)
    if one_pass:  # noqa: SIM108
        var = (x * x).mean(-1) - mean.squeeze(-1) ** 2
    else:
        var = ((x - mean) ** 2).mean(-1)
    return (var + 1e-5).sqrt()


def channel_std_numpy(x):
    return np.sqrt(np.var(np.asarray(x, dtype=np.float64), axis=-1) + 1e-5)


def test_bug_one_pass_variance():
    x = torch.randn(4, 16, 200) + 6
    left, right = channel_std_numpy(x.numpy()), channel_std(x, one_pass=True).numpy()
    np.testing.assert_array_less(np.abs(left - right), 1e-8 * left)


def test_rounding_two_pass_variance():
    x = torch.randn(4, 16, 200) + 6
    left, right = channel_std_numpy(x.numpy()), channel_std(x, one_pass=False).numpy()
    np.testing.assert_array_less(np.abs(left - right), 1e-8 * left)
