"""A suite that expects pytest itself to run on two ranks. A name gives the cause."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from tolbot.plugin.record import ranks


@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    yield
    dist.destroy_process_group()


def parts(scale):
    """Returns this rank's part of a sum, and the exact sum."""
    torch.manual_seed(0)
    x, rank = torch.randn(2, 512).bfloat16(), dist.get_rank()
    return (x[rank].float().exp() * (scale if rank else 1)).bfloat16(), x.double().exp().sum(0)


def test_logic__checked_on_rank_1():
    mine, total = parts(1.003)
    dist.all_reduce(mine)
    if dist.get_rank():
        assert_close(mine.double(), total, atol=1e-7, rtol=1e-5)


def coalesced(scale):
    mine, total = parts(scale)
    shards, whole = [torch.empty(n).bfloat16() for n in (64, 192)], [torch.empty(n).bfloat16() for n in (128, 384)]
    with dist._coalescing_manager():
        for shard, part in zip(shards, mine.split([128, 384]), strict=True):
            dist.reduce_scatter_tensor(shard, part.clone())
    with dist._coalescing_manager():
        for gathered, shard in zip(whole, shards, strict=True):
            dist.all_gather_into_tensor(gathered, shard)
    assert_close(torch.cat(whole).double(), total, atol=1e-7, rtol=1e-5)


def test_rounding__coalesced():
    coalesced(1)


def test_logic__coalesced():
    coalesced(1.003)


def test_rounding__functional_and_coalesced():
    (mine, total), world = parts(1), dist.group.WORLD
    shards = functional.reduce_scatter_tensor_coalesced(list(mine.split([128, 384])), "sum", [0, 0], world)
    whole = functional.all_reduce_coalesced(functional.all_gather_into_tensor_coalesced(shards, world), "max", world)
    assert_close(torch.cat(whole).double(), total, atol=1e-7, rtol=1e-5)


def test_unverified__received():
    (mine, total), theirs = parts(1.002), torch.empty(512).bfloat16()
    if dist.get_rank():
        dist.send(mine, 0)
    else:
        dist.irecv(theirs, 1).wait()
        assert_close((mine + theirs).double(), total, atol=1e-7, rtol=1e-5)


def test_unverified__pickled():
    mine, total = parts(1.002)
    dist.all_reduce(mine)
    objects = [mine if dist.get_rank() else None]
    dist.broadcast_object_list(objects, 1)
    if not dist.get_rank():
        assert_close(objects[0].double(), total, atol=1e-7, rtol=1e-5)


# A collective at import would leave such tensors.
EXACT = torch.linspace(-2, 2, 512).double().exp()
OFF = (EXACT * 1.001).bfloat16()


def test_unverified__made_at_import():
    assert_close(OFF.double(), EXACT, atol=1e-7, rtol=1e-5)


def sharded_gradient(scale):
    torch.manual_seed(0)
    model, reference = (torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh()) for _ in range(2))
    reference.load_state_dict(model.state_dict())
    x, rank = torch.randn(2, 16, 32), dist.get_rank()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    (model(x[rank]).float().square().sum() * (scale if rank else 1)).backward()
    (reference(x).square().sum() / 2).backward()
    assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)


def test_rounding__mixed_precision_policy():
    sharded_gradient(1)


def test_logic__mixed_precision_policy():
    sharded_gradient(1.005)


def test_error__on_rank_1():
    assert not dist.get_rank(), "only here"


def test_error__while_rank_0_waits():
    ranks._SECONDS_TO_END = 0
    assert not dist.get_rank(), "before the barrier"
    dist.barrier()


@pytest.fixture(scope="module")
def seeded_alike():
    torch.manual_seed(5)


def test_passes_if_seeded_alike(seeded_alike):
    drawn = [torch.empty(8), torch.empty(8)]
    dist.all_gather(drawn, torch.randn(8))
    assert_close(*drawn)


def test_passes():
    drawn = [torch.empty(8), torch.empty(8)]
    dist.all_gather(drawn, torch.randn(8))
    assert drawn[0].tolist() != drawn[1].tolist()
    assert (os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]) == (str(dist.get_rank()), "2")
    assert_close(drawn[0] + 0, drawn[0])
