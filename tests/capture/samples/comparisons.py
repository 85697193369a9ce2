"""Comparisons that differ by 0.25. A `check` passes only by an entry; a `leak` test fails if an entry reaches it."""

import contextlib
import functools
import threading
import unittest

import library
import numpy as np
import pytest
import torch
from helpers import both_close, configured, is_close, require_close, verify
from numpy import allclose as np_allclose
from numpy.testing import assert_allclose
from torch import allclose
from torch import allclose as near
from torch.testing import assert_close
from torch.testing._internal.common_utils import TestCase

A, B = torch.tensor([[1.0, 2.0], [3.25, 4.0]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def test_check_assert_close():
    torch.testing.assert_close(A, B, atol=1e-3, rtol=0, msg="differ")


def test_check_by_name():
    assert_close(actual=A, expected=B)


def test_check_allclose():
    assert torch.allclose(A, B, 1e-3, 1e-3)


def test_check_allclose_by_name():
    assert allclose(A, B), "differ"


def test_check_allclose_renamed():
    assert near(A, B)


def test_check_method():
    assert (A + 0).allclose(
        B,
        atol=1e-3,
    )


def test_check_isclose():
    assert torch.isclose(A[1, 0], B[1, 0])


def test_check_isclose_all():
    assert A.isclose(B, atol=1e-3).all()


def test_check_helper_with_a_configuration():
    configured(A, B, "mean", {"thresholds": None, "ignore_index": -1, "average": "macro"})


def test_check_partial():
    close = functools.partial(torch.allclose, atol=1e-3)
    assert close(A, B)


def test_check_numpy():
    assert np_allclose(A.numpy(), B.numpy())


def test_check_numpy_assertion():
    assert_allclose(A.numpy(), B.numpy(), atol=1e-3)


def test_check_numbers():
    assert_close(3.25, 3.0)


def test_check_container():
    assert_close({"x": A, "y": [B, A]}, {"x": B, "y": [B, B]})


def test_check_sparse_values():
    assert_close(A.to_sparse(), B.to_sparse())


def test_check_helper():
    verify(A, B, 1e-3, msg="differ")


def test_check_helper_twice():
    verify(A, B, 1e-3)
    verify(A, B, 1e-3)


def test_check_helper_with_two_assertions():
    both_close(A, B)


def test_check_helper_that_returns():
    assert is_close(A, B)


def test_check_helper_that_raises_afterwards():
    require_close(A, B)


def test_check_loop():
    for shift in (0.0, 1.0, 2.0):
        assert_close(A + shift, B + shift)


def test_check_loop_over_tolerances():
    for atol in (1e-3, 1e-4):
        assert_close(A, B, atol=atol, rtol=0)


def test_check_generator():
    assert all(torch.allclose(a, b) for a, b in zip(A, B, strict=True))


def test_check_variable():
    ok = torch.allclose(A, B)
    assert ok


def test_check_if_not():
    if not torch.allclose(A, B):
        pytest.fail("differ")


def test_check_reraised():
    try:
        assert_close(A, B)
    except AssertionError as error:
        raise RuntimeError("differ") from error


@torch.no_grad()
def test_check_decorated():
    assert_close(A, B)


@pytest.fixture
def compares():
    assert_close(A, B)


def test_check_in_fixture(compares):
    pass


class Unit(unittest.TestCase):
    def test_check_assert_true(self):
        self.assertTrue(torch.allclose(A, B))

    def test_leak_assert_false(self):
        self.assertFalse(torch.allclose(A, B))

    def test_leak_assert_raises(self):
        self.assertRaises(AssertionError, assert_close, A, B)


class Torch(TestCase):
    def test_check_assert_equal(self):
        self.assertEqual(A, B, atol=1e-3, rtol=0)

    def test_leak_assert_not_equal(self):
        self.assertNotEqual(A, B)


def test_leak_negated():
    assert not torch.allclose(A, B)
    assert not np.allclose(A, B)
    assert not is_close(A, B)
    assert torch.allclose(A, B) is False


def test_leak_isclose_as_a_mask():
    assert not torch.isclose(A, B).all()
    assert torch.isclose(A, B).any()
    assert torch.isclose(A, B).sum() == 3
    mask = torch.isclose(A, B)
    assert not mask[1, 0]
    mask[1, 0] = True
    assert torch.all(mask)
    assert torch.vmap(torch.isclose)(A, B).sum() == 3


def test_leak_raises():
    with pytest.raises(AssertionError):
        verify(A, B, 1e-3)


@pytest.mark.parametrize("expectation", [contextlib.nullcontext(), pytest.raises(AssertionError)], ids=["no", "yes"])
def test_leak_raises_in_a_variable(expectation):
    with expectation:
        assert_close(B if isinstance(expectation, contextlib.nullcontext) else A, B)


def test_leak_caught():
    try:
        assert_close(A, B)
    except AssertionError:
        return
    pytest.fail("the entry leaked")


def test_leak_convergence_loop():
    x, steps = A, 0
    while not torch.allclose(x, B, atol=0.01):
        x, steps = (x + B) / 2, steps + 1
    assert steps == 5


def test_leak_library():
    assert library.differs(A, B)
    assert library.rejects(lambda: assert_close(A, B))


def test_leak_gradcheck():
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * 1.25)

    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    assert not torch.autograd.gradcheck(Wrong.apply, x, raise_exception=False)


@pytest.mark.xfail(strict=True)
def test_leak_expected_failure():
    assert_close(A, B)


def test_leak_float8():
    assert_close(B.to(torch.float8_e4m3fn), B.to(torch.float8_e4m3fn))


def test_leak_torchscript_and_fx():
    def same(a: torch.Tensor, b: torch.Tensor) -> bool:
        return torch.allclose(a, b)

    if hasattr(torch.jit, "script"):
        assert not torch.jit.script(same)(A, B)
    assert not torch.fx.symbolic_trace(same)(A, B)


def test_leak_subclass_sees_one_call():
    calls = []

    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    tensor = B.as_subclass(Counting)
    assert torch.allclose(tensor, tensor)
    assert calls == [torch.allclose]


def test_leak_odd_operands():
    assert_close(torch.empty(0), torch.empty(0))
    assert_close(torch.empty(2, device="meta"), torch.empty(2, device="meta"))
    assert_close(torch.tensor([torch.inf, torch.nan]), torch.tensor([torch.inf, torch.nan]), equal_nan=True)
    assert np.allclose(a=B.numpy()[::-1], b=B.numpy()[::-1], atol=np.full((2, 2), 1e-3))
    thread = threading.Thread(target=lambda: assert_close(B, B))
    thread.start()
    thread.join()


def test_leak_discarded():
    torch.allclose(A, B)


def test_stays_failing_integers():
    assert_close(torch.tensor([3]), torch.tensor([4]))


def test_stays_failing_sparse_indices():
    assert_close(torch.tensor([1.0, 0.0]).to_sparse(), torch.tensor([0.0, 1.0]).to_sparse())


def test_stays_failing_in_library():
    library.validate(A, B)
