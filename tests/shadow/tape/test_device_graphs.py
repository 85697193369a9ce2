"""CUDA graphs, on a GPU and on a stand-in that defers its kernels and forbids copies while it captures."""

from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tolbot.devices.select import select_device
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.storages import note_existing_tensors


class Stream(TorchDispatchMode):
    """Lies below the recorder. While it captures, an operator is queued, and its result is uninitialised."""

    queue = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) if self.queue is None else self.defer(func, args, kwargs or {})

    def defer(self, func, args, kwargs):
        if func._schema.is_mutable:
            self.queue.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        if not func.is_view:
            self.queue.append(lambda: result.copy_(func(*args, **kwargs)))
            result.zero_()
        return result


class Graph:
    def replay(self):
        with _disable_current_modes():
            for kernel in self.kernels:
                kernel()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield "cuda"
        return
    stream, waits = Stream(), []

    @contextmanager
    def capture(graph):
        graph.kernels = stream.queue = []
        yield
        stream.queue = None

    def watch(name):
        original = getattr(torch.Tensor, name)

        def method(*args, **kwargs):
            waits.extend([name] * (stream.queue is not None))
            return original(*args, **kwargs)

        monkeypatch.setattr(torch.Tensor, name, method)

    for name in ("cpu", "to", "item", "__bool__"):
        watch(name)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: stream.queue is not None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with stream:
        yield "cpu"
    assert not waits


def captured(x, scale):
    """Returns the graph's `replay`, and its output."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gap = x.max() - x.min()
        torch.isclose(gap, gap).all()
        out = (x.float() * scale).bfloat16()
    return graph.replay, out


def verdicts_on(case, device):
    torch.manual_seed(0)
    return diagnose(case, device=select_device(device))


def close(out, x):
    torch.testing.assert_close(out.float(), x.float() / 3, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("scale", "cause"), [(1 / 3, "unverified"), (0.3340, "unverified"), (0.5, "excess")])
def test_a_graphs_result_is_never_rounding(device, scale, cause):
    def case():
        x = torch.zeros(4096, dtype=torch.bfloat16, device=device)
        replay, out = captured(x, scale)
        x.copy_(torch.randn(4096))
        replay()
        close(out, x)

    (verdict,) = verdicts_on(case, device)

    assert verdict.cause == cause, verdict.explanation
    assert cause == "excess" or "may come from a CUDA or NPU graph" in verdict.explanation


@pytest.mark.parametrize("reads_first", [False, True])
def test_the_output_of_an_older_graph_is_not_input_data(device, reads_first):
    x = torch.randn(4096, device=device).bfloat16()
    replay, out = captured(x, 0.3336)
    replay()
    note_existing_tensors()

    def case():
        if reads_first:
            out.sum()
        reference = x.float() / 3
        replay()
        torch.testing.assert_close(out.float(), reference, atol=1e-6, rtol=0)

    (verdict,) = verdicts_on(case, device)

    assert verdict.cause == "unverified" and "CUDA or NPU graph" in verdict.explanation, verdict.explanation


def test_a_custom_operator_does_not_hide_a_graph(device):
    x = torch.zeros(4096, dtype=torch.bfloat16, device=device)
    replay, out = captured(x, 0.3336)

    @torch.library.custom_op("tolbot_tests::graphed", mutates_args=())
    def graphed(value: torch.Tensor) -> torch.Tensor:
        x.copy_(value)
        replay()
        return out.clone()

    def case():
        value = torch.randn(4096, device=device).bfloat16()
        close(graphed(value), value)

    note_existing_tensors()
    (verdict,) = verdicts_on(case, device)

    assert verdict.cause == "unverified" and "CUDA or NPU graph" in verdict.explanation, verdict.explanation


def test_a_later_write_to_another_row_does_not_hide_a_graph(device):
    def case():
        x = torch.randn(64, device=device).bfloat16()
        cache, graph = torch.zeros(4096, 64, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            cache[1].copy_(x.float() * 0.3336)
        graph.replay()
        cache[0].add_(1)
        close(cache[1], x)

    (verdict,) = verdicts_on(case, device)

    assert verdict.cause == "unverified" and "CUDA or NPU graph" in verdict.explanation, verdict.explanation


def test_a_mock_of_a_devices_module_is_not_capturing(monkeypatch):
    monkeypatch.setitem(vars(torch), "npu", MagicMock())
    x = torch.randn(4096).bfloat16()
    note_existing_tensors()

    assert [verdict.cause for verdict in verdicts_on(lambda: close(x / 3, x), "cpu")] == ["rounding"]


def test_eager_code_beside_a_graph_is_diagnosed_as_usual(device):
    def case():
        x = torch.randn(4096, device=device).bfloat16()
        captured(x, 1 / 3)[0]()
        close((x.float() / 3).bfloat16(), x)
        torch.testing.assert_close((x.float() * 0.3336).bfloat16().float(), x.float() / 3, atol=1e-6, rtol=0)

    assert [(v.cause, v.reason) for v in verdicts_on(case, device)] == [("rounding", None), ("logic", "twins-differ")]
