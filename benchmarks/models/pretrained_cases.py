"""Pretrained models in bfloat16 against float32: as they are, and with one layer changed."""

import copy

import pytest
import torch
from huggingface_hub import hf_hub_download
from resnet import ResNet18
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

SENTENCE = "The train leaves at seven in the morning, and nobody knew why the machine had stopped."
LAYERS = {"gpt2": "transformer.h.7.ln_2", "bert": "encoder.layer.4.output.LayerNorm", "resnet": "layer3.1.bn1"}


def load(name):
    if name == "gpt2":
        return AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_kernels=False)
    if name == "bert":
        return AutoModel.from_pretrained("google-bert/bert-base-uncased", use_kernels=False)
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


@pytest.fixture(scope="session", params=LAYERS)
def named_model(request):
    return request.param, load(request.param).eval()


@pytest.mark.parametrize("change", ["none", "epsilon", "scale"])
@torch.no_grad()
def test_model(named_model, change):
    name, model = named_model
    narrow = copy.deepcopy(model).to(torch.bfloat16)
    layer = narrow.get_submodule(LAYERS[name])
    if change == "epsilon":
        layer.eps *= 10
    if change == "scale":
        layer.weight *= 1.01
    x = torch.randn(1, 3, 224, 224) if name == "resnet" else torch.randint(1000, 20000, (1, 32))
    if name == "bert":
        x = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")(SENTENCE, return_tensors="pt").input_ids
    expected, actual = model(x)[0], narrow(x.bfloat16() if name == "resnet" else x)[0]
    torch.testing.assert_close(actual.float(), expected, atol=1e-2, rtol=0)
