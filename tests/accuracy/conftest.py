"""Each test computes on the device, and again on the CPU in float64 from the very same values."""

import os

import pytest
import torch

from tolbot.devices.select import select_device


@pytest.fixture(scope="session")
def device():
    return select_device(os.environ.get("TOLBOT_DEVICE", "auto")).name


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def both_ways(device):
    """Runs `function` forward and backward. Gives two lists: the output, then a gradient for each input."""

    def run(function, *inputs):
        on_device = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        in_float64 = [tensor.double().requires_grad_() for tensor in inputs]
        output, exact = function(*on_device), function(*in_float64)
        upstream = torch.randn(output.shape).to(output.dtype)
        actual = [output, *torch.autograd.grad(output, on_device, upstream.to(device))]
        expected = [exact, *torch.autograd.grad(exact, in_float64, upstream.double())]
        return [tensor.detach() for tensor in actual], [tensor.detach().to(output) for tensor in expected]

    return run
