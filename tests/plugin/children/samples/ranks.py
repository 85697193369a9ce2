"""Checks in child processes. A name gives the cause."""

import multiprocessing.connection
import os
import subprocess
import sys

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # Else `assert_close` imports it in every forked rank of every replay.
import torch.multiprocessing as mp
from torch.testing import assert_close

FORK = multiprocessing.get_context("fork")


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


def notes_its_start(rank, parent, port):
    assert (os.getppid(), os.environ["MASTER_PORT"], os.environ["SET_BY_THE_TEST"]) == (parent, port, "1")
    with open("starts", "a") as file:
        print("forked" if "tolbot.plugin.children.fork_server" in sys.modules else "spawned", file=file)
    by_rows(rank, 1.001)


def test_logic__spawned(tmp_path, monkeypatch):
    monkeypatch.setenv("SET_BY_THE_TEST", "1")
    monkeypatch.setenv("MASTER_PORT", port := str(tmp_path))
    on_two_ranks(notes_its_start, tmp_path, os.getpid(), port, method="spawn")


def fails_deep_down(rank):
    torch.nn.Sequential(torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(3, 3))))(torch.ones(2, 5))


def test_error__in_a_rank(tmp_path):
    on_two_ranks(fails_deep_down, tmp_path)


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
    run_in_a_fork(worse_on_the_last, 0)


def run_in_a_fork(work, *args):
    process = FORK.Process(target=work, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0
    return process


def serve(link):
    while True:
        x = torch.tensor([link.recv()])
        assert_close(x * 2, x)
        link.send("done")


@pytest.fixture
def server():
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=serve, args=(theirs,))
    process.start()
    yield
    ours.send(1.0)
    is_alive = ours in multiprocessing.connection.wait([ours, process.sentinel])
    process.kill()
    process.join()
    assert is_alive


def test_checks_in_teardown_and_is_killed(server):
    pass


def test_fails_again_in_a_pool():
    worse_on_the_last(0)
    with FORK.Pool(1) as pool:
        pool.map(worse_on_the_last, [1])


def test_fails_again_in_a_grandchild():
    worse_on_the_last(0)
    run_in_a_fork(run_in_a_fork, worse_on_the_last, 1)


def test_cannot_start_twice():
    process = run_in_a_fork(lambda: None)
    with pytest.raises(AssertionError, match="twice"):
        process.start()


def draws_from_seed_7():
    assert torch.randn(()) == torch.randn((), generator=torch.Generator().manual_seed(7))


def test_keeps_a_forkservers_seed():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["seeds_at_import"])
    process = context.Process(target=draws_from_seed_7)
    process.start()
    process.join()
    assert process.exitcode == 0


def save_product(x, path):
    torch.save(x @ x, path)


def fill(x, out):
    out.copy_(x.float().exp() * 1.0002)


def test_unverified__in_shared_memory():
    x, out = torch.randn(512).half(), torch.zeros(512).half().share_memory_()
    process = multiprocessing.get_context("fork").Process(target=fill, args=(x, out))
    process.start()
    process.join()
    assert_close(out.float(), x.float().exp())


@pytest.fixture(scope="module")
def copied_by_a_program(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("program"), torch.randn(512).half()
    numpy.save(folder / "made.npy", (numpy.exp(numpy.array(x.tolist())) * 1.0002).astype("f2"))
    subprocess.run(["cp", folder / "made.npy", folder / "out.npy"], check=True)
    return x, folder / "out.npy"


def test_unverified__from_a_program(copied_by_a_program):
    x, path = copied_by_a_program
    assert_close(torch.from_numpy(numpy.load(path)).float(), x.float().exp())


def test_unverified__checked_in_the_parent(tmp_path):
    x = torch.randn(256, 256)
    process = multiprocessing.get_context("fork").Process(target=save_product, args=(x, tmp_path / "out.pt"))
    process.start()
    process.join()
    assert_close(torch.load(tmp_path / "out.pt").double(), x.double() @ x.double(), atol=1e-7, rtol=0)
