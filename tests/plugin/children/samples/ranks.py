"""Checks in child processes. A name gives the cause."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # Else `assert_close` imports it in every forked rank of every replay.
import torch.multiprocessing as mp
from torch.testing import assert_close


def on_two_ranks(work, folder, *args, method="fork"):
    mp.start_processes(rank_main, (work, folder / "store", args), nprocs=2, start_method=method)


def rank_main(rank, work, store, args):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    work(rank, *args)
    dist.destroy_process_group()


def operands():
    torch.manual_seed(0)
    return torch.randn(256, 64).half(), torch.randn(64, 256).half()


def by_rows(rank, scale=1.0, atol=1e-4):
    x, w = operands()
    out = x.chunk(2, 1)[rank] @ w.chunk(2)[rank] * (scale if rank else 1.0)
    dist.all_reduce(out)
    assert_close(out.float(), x.float() @ w.float(), atol=atol, rtol=0)


def test_rounding__tensor_parallel(tmp_path):
    on_two_ranks(by_rows, tmp_path)


def test_logic__scale_on_one_rank(tmp_path):
    on_two_ranks(by_rows, tmp_path, 1.001)


def test_logic__spawned(tmp_path):
    on_two_ranks(by_rows, tmp_path, 1.001, method="spawn")


def test_passes(tmp_path):
    on_two_ranks(by_rows, tmp_path, 1.0, 0.1)


def test_expects_a_failure(tmp_path):
    with pytest.raises(mp.ProcessRaisedException):
        on_two_ranks(by_rows, tmp_path)


def scattered(rank, scale):
    """The faulty rank checks nothing, and has ended by the time that the other does."""
    torch.manual_seed(rank)
    x, w = torch.randn(16, 64).half(), torch.randn(64, 32).half()
    dist.broadcast(x, 0)
    dist.broadcast(w, 1)
    part, parts = torch.empty(8, 32).half(), [torch.empty(8, 32).half() for _ in range(2)]
    product = x.chunk(2, 1)[rank] @ w.chunk(2)[rank] * (scale if rank else 1.0)
    dist.reduce_scatter(part, list(product.chunk(2)))
    dist.all_gather(parts, part)
    if rank == 0:
        assert (torch.cat(parts).float() - x.float() @ w.float()).abs().max() < 1e-4


def test_logic__checked_on_one_rank(tmp_path):
    on_two_ranks(scattered, tmp_path, 1.002)


def worse_on_the_last(rank):
    x = torch.randn(64)
    assert_close(x + rank + 1, x)


def test_logic__worst_rank(tmp_path):
    on_two_ranks(worse_on_the_last, tmp_path)


def test_logic__plain_process():
    process = multiprocessing.get_context("fork").Process(target=worse_on_the_last, args=(0,))
    process.start()
    process.join()
    assert process.exitcode == 0


def save_product(x, path):
    torch.save(x @ x, path)


def test_unverified__checked_in_the_parent(tmp_path):
    x = torch.randn(256, 256)
    process = multiprocessing.get_context("fork").Process(target=save_product, args=(x, tmp_path / "out.pt"))
    process.start()
    process.join()
    assert_close(torch.load(tmp_path / "out.pt").double(), x.double() @ x.double(), atol=1e-7, rtol=0)
