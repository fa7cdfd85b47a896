"""Whisper's log-mel features."""

import math

import numpy as np

from quantize_cli.numerics.tensors import Array

# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27
_WHISPER_TOP_HZ = 8000.0


def log_mel(wave: Array, rate: int, bands: int, window: int, hop: int) -> Array:
    """Bands x frames: log10 of mel power, floored 80 dB under its peak, as (x + 4) / 4."""
    padded = np.pad(wave.astype(np.float32), window // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    level = np.log10(np.maximum(_mel_filters(rate, bands, window) @ power.T, 1e-10))
    return np.asarray((np.maximum(level, level.max() - 8) + 4) / 4, np.float32)


def _mel_filters(rate: int, bands: int, window: int) -> Array:
    """Triangles of equal area."""
    mels = np.linspace(0, _KNEE_MEL + math.log(_WHISPER_TOP_HZ / _KNEE_HZ) / _LOG_STEP, bands + 2)
    above = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    edges = np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above)
    hertz = np.fft.rfftfreq(window, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners])
