"""A Conformer's convolution module ignored the padding mask, so padded frames bled into the last valid ones and an
utterance encoded differently in a batch than alone.

https://github.com/pytorch/audio/issues/4205
"""

import torch
import torch.nn.functional as F
from torch import nn


class Encoder(nn.Module):
    def __init__(self, dim, mask_padding):
        super().__init__()
        self.mask_padding = mask_padding
        self.norm, self.expand, self.project = nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        self.depthwise = nn.Conv1d(dim, dim, 7, padding=3, groups=dim)

    def forward(self, x, lengths):
        valid = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        hidden = F.glu(self.expand(self.norm(x)))
        if self.mask_padding:
            hidden = hidden * valid
        x = x + self.project(F.silu(self.depthwise(hidden.mT).mT))
        return (x * valid).sum(1) / lengths[:, None]


@torch.no_grad()
def embeddings(mask_padding):
    encoder, lengths = Encoder(32, mask_padding).eval(), torch.tensor([120, 97, 75, 58])
    clips = [torch.randn(n, 32) for n in lengths.tolist()]
    batched = encoder(nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths)
    encoder.double()
    alone = [encoder(clip[None].double(), n[None]) for clip, n in zip(clips, lengths, strict=True)]
    return batched, torch.cat(alone).float()


def test_bug_padding_reaches_the_convolution():
    actual, expected = embeddings(mask_padding=False)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_rounding_batched_against_single():
    actual, expected = embeddings(mask_padding=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
