"""A spectrogram is framed with the symmetric Hann window in place of the periodic one.

https://github.com/Blaizzy/mlx-audio/pull/920
"""

import numpy as np
import torch

N_FFT, HOP = 400, 160


def spectrogram(wave, periodic):
    window = torch.hann_window(N_FFT, periodic=periodic)
    return torch.stft(wave, N_FFT, HOP, window=window, center=False, return_complex=True).abs().T


def spectrogram_numpy(wave):
    frames = np.lib.stride_tricks.sliding_window_view(wave.astype(np.float64), N_FFT)[::HOP]
    return np.abs(np.fft.rfft(frames * np.hanning(N_FFT + 1)[:-1]))


def cached_features(path, wave, periodic):
    np.save(path, spectrogram(wave, periodic).numpy())
    return np.load(path)


def test_bug_symmetric_window(tmp_path):
    wave = 0.1 * torch.randn(2400)
    cache = cached_features(tmp_path / "clip.npy", wave, periodic=False)
    residual = spectrogram_numpy(wave.numpy()) - cache
    assert np.sqrt(np.mean(residual**2)) < 1e-8


def test_rounding_periodic_window(tmp_path):
    wave = 0.1 * torch.randn(2400)
    cache = cached_features(tmp_path / "clip.npy", wave, periodic=True)
    residual = spectrogram_numpy(wave.numpy()) - cache
    assert np.sqrt(np.mean(residual**2)) < 1e-8
