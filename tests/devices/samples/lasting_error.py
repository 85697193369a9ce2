"""A read out of range leaves the device unusable, as a device-side assert does."""

import torch
from torch.testing import assert_close

RUNS = []


def test_error__reads_out_of_range():
    torch.ones(4, device="npu")[torch.tensor([9], device="npu")].cpu()


def test_passes__innocent():
    assert_close(torch.ones(4, device="npu").cpu(), torch.ones(4))


def test_rounding__after_it():
    x = torch.randn(64)
    assert_close(x.npu().half().exp().cpu().float(), x.exp())


def test_logic__before_a_bad_read():
    """Only a replay, which goes on past a failing check, reaches the read."""
    x = torch.randn(64, device="npu")
    assert_close(x * 1.02, x)
    x[torch.tensor([99], device="npu")].cpu()


def test_rounding__after_a_bad_replay():
    x = torch.randn(64)
    assert_close(x.npu().half().exp().cpu().float(), x.exp())


def test_logic__with_the_memory_to_itself():
    """A replay reaches the check only if the one before it emptied the cache."""
    RUNS.append(torch.npu.emptied)
    x = torch.randn(64, device="npu")
    assert len(set(RUNS)) == len(RUNS)
    assert_close(x * 1.02, x)
