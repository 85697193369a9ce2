"""A port of Whisper's spectrogram used the symmetric Hann window where the original uses the periodic one, which
shifts the weights of every frame a little.

https://github.com/Blaizzy/mlx-audio/pull/920
"""

import torch


def spectrograms(periodic):
    audio, size, hop = 0.1 * torch.randn(4000), 400, 160
    window = 0.5 - 0.5 * torch.cos(2 * torch.pi * torch.arange(size) / (size if periodic else size - 1))
    ported = torch.fft.rfft(audio.unfold(0, size, hop) * window).abs().T
    original = torch.stft(audio, size, hop, window=torch.hann_window(size), center=False, return_complex=True)
    return ported, original.abs()


def test_bug_symmetric_window():
    actual, expected = spectrograms(periodic=False)
    assert (actual - expected).abs().max() < 1e-3


def test_rounding_periodic_window():
    actual, expected = spectrograms(periodic=True)
    assert (actual - expected).abs().max() < 1e-7
