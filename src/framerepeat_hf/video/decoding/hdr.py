"""Tone mapping from HDR to SDR.

The steps are those of FFmpeg's `zscale=t=linear:npl=203,zscale=p=bt709,tonemap=mobius,zscale=t=bt709`.
PyAV's builds of FFmpeg have no `zscale`.
"""

from functools import cache

import numpy as np

# Code points of ITU-T H.273.
PQ, HLG = 16, 18
BT709_PRIMARIES, P3_PRIMARIES = 1, 12

# ITU-R BT.2408 defines reference white as 203 cd/m2. Luminance is expressed in multiples of it.
WHITE_NITS, PEAK_NITS = 203.0, 1000.0
PEAK = PEAK_NITS / WHITE_NITS
# Luminance up to the knee is unchanged. Higher values are compressed into the range from the knee to white.
KNEE = 0.5
DISPLAY_GAMMA = 2.4
LEVEL_COUNT = 2**16

BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
P3_TO_BT709 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]])
TO_BT709 = {BT709_PRIMARIES: np.eye(3), P3_PRIMARIES: P3_TO_BT709}


def apply_tone_mapping(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 RGB (H, W, 3) in PQ or HLG to uint8 RGB in BT.709."""
    matrix = TO_BT709.get(primaries, BT2020_TO_BT709).astype(np.float32)
    planes = _build_eotf_table(transfer)[pixels.reshape(-1, 3).T]
    luminance = np.maximum(matrix @ planes, 0)
    # One factor for all three channels preserves the hue.
    max_channel = np.maximum(luminance.max(axis=0), KNEE)
    luminance *= _apply_mobius_curve(np.minimum(max_channel, PEAK)) / max_channel * (LEVEL_COUNT - 1)
    return _build_gamma_table()[luminance.astype(np.uint16)].T.reshape(pixels.shape)


def _apply_mobius_curve(luminance: np.ndarray) -> np.ndarray:
    """Apply the curve that has slope 1 at `KNEE` and value 1 at `PEAK`."""
    excess = luminance - KNEE
    curvature = 1 / (1 - KNEE) - 1 / (PEAK - KNEE)
    return KNEE + excess / (1 + curvature * excess)


@cache
def _build_eotf_table(transfer: int) -> np.ndarray:
    """Return the linear luminance of every 16-bit signal value, according to ITU-R BT.2100."""
    signal = np.linspace(0, 1, LEVEL_COUNT)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        log_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, log_segment) ** 1.2
    return (nits / WHITE_NITS).astype(np.float32)


@cache
def _build_gamma_table() -> np.ndarray:
    return np.round(255 * np.linspace(0, 1, LEVEL_COUNT) ** (1 / DISPLAY_GAMMA)).astype(np.uint8)
