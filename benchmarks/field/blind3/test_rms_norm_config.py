"""A fused RMS norm keeps a built-in epsilon and ignores the configured one.

https://github.com/apache/tvm/pull/15856
"""

import torch
import torch.nn.functional as F

CONFIG = {"hidden": 128, "eps": 1e-5}


def fused_rms_norm(x, weight, eps=1e-6):
    h = x.float()
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return h.to(x.dtype) * weight


def dump(folder, **options):
    x = (0.02 * torch.randn(16, CONFIG["hidden"])).bfloat16()
    weight = (1 + 0.2 * torch.randn(CONFIG["hidden"])).bfloat16()
    plain = F.rms_norm(x.float(), x.shape[-1:], weight.float(), CONFIG["eps"])
    torch.save({"hidden": plain}, folder / "rank0.pt")
    torch.save({"hidden": fused_rms_norm(x, weight, **options)}, folder / "rank1.pt")


def verify(folder):
    a, b = (torch.load(folder / f"rank{i}.pt")["hidden"].float() for i in range(2))
    if torch.linalg.norm(a - b) / torch.linalg.norm(a) > 3e-4:
        raise AssertionError("the two ranks disagree on the hidden state")


def test_bug_builtin_epsilon(tmp_path):
    dump(tmp_path)
    verify(tmp_path)


def test_rounding_configured_epsilon(tmp_path):
    dump(tmp_path, eps=CONFIG["eps"])
    verify(tmp_path)
