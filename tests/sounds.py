"""Synthetic sounds that are not speech, three seconds of each at 16 kHz."""

import numpy as np
from scipy import signal

RATE = 16000
TIME = np.arange(3 * RATE) / RATE
NOISE = np.random.default_rng(0).standard_normal(len(TIME))


def harmonics(hertz):
    phase = 2 * np.pi * np.cumsum(np.broadcast_to(hertz, TIME.shape)) / RATE
    return sum(np.sin(order * phase) / order for order in range(1, 8))


MELODY = 220 * 2 ** (np.array([0, 4, 7, 5, 9, 2, 11, 7, 4, 0]).repeat(len(TIME) // 10) / 12)
SOUNDS = {
    "hiss": NOISE,
    "rumble": signal.sosfilt(signal.butter(2, 150, fs=RATE, output="sos"), NOISE),
    "muted": np.round(NOISE / 2),
    "hum": harmonics(120) + 0.01 * NOISE,
    "tone": np.sin(2 * np.pi * 200 * TIME),
    "beeps": np.sin(2 * np.pi * 1000 * TIME) * (TIME % 1 < 0.5),
    "music": harmonics(MELODY),
    "chords": (harmonics(MELODY) + harmonics(1.5 * MELODY)) * np.exp(-5 * (TIME % 0.3)),
}
