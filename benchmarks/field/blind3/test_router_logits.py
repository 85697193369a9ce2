"""Router logits are rounded to bfloat16 on their way to a float32 softmax.

https://github.com/vllm-project/vllm/pull/14027
"""

import json

import torch
import torch.nn.functional as F


def route(x, gate, upcast_first):
    logits = F.linear(x.float(), gate.float()) if upcast_first else F.linear(x, gate).float()
    return logits.softmax(-1)


def routing_report(upcast_first):
    x, gate = torch.randn(12, 64).bfloat16(), (0.2 * torch.randn(8, 64)).bfloat16()
    record = {
        "run_a": (x.double() @ gate.double().T).softmax(-1).tolist(),
        "run_b": torch.cat([route(part, gate, upcast_first) for part in x.split(4)]).tolist(),
    }
    return json.dumps(record)


def mismatches(report):
    record = json.loads(report)
    found = []
    for token, (row_a, row_b) in enumerate(zip(record["run_a"], record["run_b"], strict=True)):
        for expert, (a, b) in enumerate(zip(row_a, row_b, strict=True)):
            if abs(a - b) > 5e-9:
                found.append((token, expert))
    return found


def test_bug_logits_in_bfloat16():
    assert not mismatches(routing_report(upcast_first=False))


def test_rounding_logits_in_float32():
    assert not mismatches(routing_report(upcast_first=True))
