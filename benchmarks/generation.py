"""Diagnoses the greedy tokens of a pretrained model in bfloat16, and prints the findings as a Markdown table.

Eager attention is compared with SDPA, once as it is and once with a planted wrong position. The budgets are the
defaults. Needs `transformers`, which downloads the model from Hugging Face:

    python benchmarks/generation.py [--model distilbert/distilgpt2] [--tokens 20]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPTS = [
    "The train leaves at seven in the morning, and",
    "We measured the error twice and got",
    "She has been learning the piano for",
    "Nobody knew why the machine had stopped",
]
SERVING = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def generate(name, attention, prompt, tokens, shift=0):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation=attention)

    def decode_at(module, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1:
            kwargs["position_ids"] = kwargs["position_ids"] + shift
        return args, kwargs

    if shift:
        model.register_forward_pre_hook(decode_at, with_kwargs=True)
    batch = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    return model.generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=0)[0].tolist()
"""
TESTS = """
import pytest
from serving import generate

NAME, TOKENS, PROMPTS = {settings!r}


@pytest.mark.parametrize("number", range(len(PROMPTS)))
def test_sdpa(number):
    out, ref = (generate(NAME, attention, PROMPTS[number], TOKENS) for attention in ("sdpa", "eager"))
    assert out == ref


@pytest.mark.parametrize("number", range(len(PROMPTS)))
def test_wrong_position(number):
    out = generate(NAME, "sdpa", PROMPTS[number], TOKENS, shift=1)
    ref = generate(NAME, "eager", PROMPTS[number], TOKENS)
    assert out == ref
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("-k", default="", help="selects tests, as in pytest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tests = TESTS.format(settings=(options.model, options.tokens, PROMPTS))
        for name, text in {"pytest.ini": "[pytest]\n", "serving.py": SERVING, "test_tokens.py": tests}.items():
            Path(folder, name).write_text(text)
        command = [sys.executable, "-m", "tolbot", "run", "--device", "cpu", "--format", "json", "--", "-k", options.k]
        began = time.monotonic()
        report = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout)
    print("| Test | Cause | First suspect | Message |")
    print("|---" * 4 + "|")
    for finding in sorted(report["findings"], key=lambda finding: finding["test"] or ""):
        suspect = next((each["text"] for each in finding["suspects"] or ()), "")
        name = (finding["test"] or "").partition("::")[2]
        print(f"| {name} | {finding['cause']} | {suspect} | {' '.join(finding['message'].split())} |")
    counts = report["counts"]
    print(f"\n{counts['passed']} of {counts['tests']} tests pass. The run took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
