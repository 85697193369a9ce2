"""`PREMUL_SUM`, which gloo lacks. A dispatch mode below the tape stands in for NCCL, on one rank."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tolbot.devices.select import select_device
from tolbot.shadow.tape.ops import Kind
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.trace import TraceOptions

FACTOR = 0.3


class PremultiplyingBackEnd(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "c10d":
            return func(*args, **(kwargs or {}))
        (tensor,) = args[0]
        return [tensor.mul_(FACTOR)], dist.all_reduce(tensor, async_op=True).boxed()


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_premul_sum_is_followed_only_where_torch_tells_its_factor(group, tmp_path):
    recording = TapeRecorder(select_device("cpu"), math.inf, ranks=tmp_path)
    with PremultiplyingBackEnd(), recording.running():
        dist.all_reduce(torch.arange(8.0), dist._make_nccl_premul_sum(FACTOR))
        recording.prepare_for_analysis()
    (op,) = (op for op in recording.storages.ops if op.name == "c10d.allreduce_")
    assert (recording.failure, op.kind) == (None, Kind.COMPUTED if hasattr(dist.ReduceOp, "unbox") else Kind.OPAQUE)
    if op.kind is Kind.COMPUTED:
        given, result = torch.arange(8.0).double(), torch.empty(8).double()
        op.kernel.in_float64({"given": [[given]], "results": [result]}, TraceOptions())
        assert torch.equal(result, given * FACTOR)
