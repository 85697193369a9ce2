"""Cross entropy over a sharded vocabulary smoothed its labels with one shard's size and mean log-probability in place
of the whole vocabulary's: NVIDIA/Megatron-LM#737, NVIDIA/Megatron-LM#7464."""

import torch
import torch.nn.functional as F

ALPHA = 0.1


def sharded_loss(logits, target, whole):
    shards = logits.chunk(2, -1)
    top = torch.stack([shard.amax(-1) for shard in shards]).amax(0)[:, None]
    log_total = sum((shard - top).exp().sum(-1) for shard in shards).log()
    loss = log_total - (logits - top).gather(1, target[:, None])[:, 0]
    seen = shards if whole else shards[:1]
    vocab = sum(shard.shape[-1] for shard in seen)
    mean_log_prob = sum((shard - top).sum(-1) for shard in seen) / vocab - log_total
    smoothing = ALPHA * vocab / (vocab - 1)
    return (1 - smoothing) * loss - smoothing * mean_log_prob


def inputs():
    torch.manual_seed(0)
    logits, target = torch.randn(32, 4096), torch.randint(4096, (32,))
    labels = torch.full_like(logits, ALPHA / 4095).scatter(1, target[:, None], 1 - ALPHA)
    return logits, target, F.cross_entropy(logits, labels, reduction="none")


def test_bug_shard_statistics():
    logits, target, expected = inputs()
    torch.testing.assert_close(sharded_loss(logits, target, False), expected, rtol=1e-4, atol=1e-4)


def test_rounding_whole_vocabulary():
    logits, target, expected = inputs()
    torch.testing.assert_close(sharded_loss(logits, target, True), expected, rtol=0, atol=1e-7)
