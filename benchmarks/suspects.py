"""What the search for a faulty line adds to diagnosing a bug, each pair measured in turn in one run.

python benchmarks/suspects.py    # needs `transformers`

The model is an eight-layer Llama of width 256, against a copy with one wrong epsilon, or with a fault that no edit
repairs. The figures are CPU time as a multiple of the verdict's alone, and the process's peak memory.
"""

import copy
import gc
import resource
import statistics
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from overhead import ROUNDS
from transformers import LlamaConfig, LlamaForCausalLM

from tolbot.shadow.direct import diagnose
from tolbot.shadow.locating.fault import Fault


def wrong_epsilon(layer):
    layer.post_attention_layernorm.variance_epsilon = 1e-5


def wrong_activation(layer):
    layer.mlp.act_fn = torch.nn.GELU()


@torch.no_grad()
def case(plant):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "num_attention_heads": 8}
    torch.manual_seed(0)
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=1000, **sizes)).eval()
    model, ids = copy.deepcopy(reference), torch.randint(1000, (2, 64))
    plant(model.model.layers[5])
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=1e-6, rtol=0)


def timed(plant, searches):
    gc.collect()
    start = time.process_time()
    with nullcontext() if searches else patch.object(Fault, "of", return_value=None):
        (verdict,) = diagnose(partial(case, plant), tries_edits=True)
    return time.process_time() - start, verdict


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    timed(wrong_epsilon, searches=False)
    print(f"Peak memory for the verdict alone: {peak_gib():.2f} GiB")
    for plant in (wrong_epsilon, wrong_activation):
        rounds = [(timed(plant, searches=False)[0], *timed(plant, searches=True)) for _ in range(ROUNDS)]
        ratio = statistics.median(searched / plain for plain, searched, _ in rounds)
        _, seconds, verdict = rounds[-1]
        print(f"{plant.__name__}: {ratio:.2f}x, {seconds:.1f} s, {peak_gib():.2f} GiB. {verdict.suspects[0].text}")
