"""Policy log-probabilities in bfloat16, gathered row by row to save memory, are as close to float32 as bfloat16 can
hold. The row-wise form is the one kept for half precision: huggingface/trl#2799, huggingface/trl#7125."""

import torch


def chosen_logps(logits, tokens):
    rows = [row.log_softmax(-1).gather(-1, ids[:, None])[:, 0] for row, ids in zip(logits, tokens, strict=False)]
    return torch.stack(rows)


def test_rounding_policy_logps():
    torch.manual_seed(0)
    logits = (torch.randn(4, 16, 1024) * 3).bfloat16()
    tokens = torch.randint(1024, (4, 16))
    want = logits.float().gather(-1, tokens[..., None])[..., 0] - logits.float().logsumexp(-1)
    torch.testing.assert_close(chosen_logps(logits, tokens).float(), want, atol=1e-3, rtol=1e-3)


def test_rounding_policy_logps_from_hidden_states():
    torch.manual_seed(0)
    hidden, head = torch.randn(4, 16, 64).bfloat16(), (torch.randn(1024, 64) * 0.3).bfloat16()
    tokens = torch.randint(1024, (4, 16))
    want = (hidden.float() @ head.float().T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    torch.testing.assert_close(chosen_logps(hidden @ head.T, tokens).float(), want, atol=1e-3, rtol=1e-3)
