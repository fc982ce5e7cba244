"""Tone mapping of HDR images to standard dynamic range and BT.709's primaries, with lookup tables.

FFmpeg's own tone mapping takes seconds to set up for each file, and about as long as decoding for each frame.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from av.video.reformatter import ColorTrc

from facetrail.core.types import YuvImage
from facetrail.video.color import BT2020_PRIMARIES, CHROMATICITIES, DISPLAY_GAMMA, compute_gamut_matrix
from facetrail.video.yuv import BT709, BT2020, get_yuv_to_rgb_matrix

HDR_TRANSFERS = {ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67}  # PQ and HLG
WHITE_NITS = 203  # diffuse white, by ITU-R BT.2408
HLG_PEAK_NITS = 1000  # the peak luminance of the reference display for HLG
HLG_GAMMA = 1.2  # HLG's system gamma at that luminance
KNEE_LUMINANCE = 0.5  # the luminance, relative to diffuse white, above which it is compressed into the remaining range


def _convert_signal_to_nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the displayed luminance of a `signal` in [0, 1] with the PQ or HLG `transfer`, by ITU-R BT.2100."""
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    scene_light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return HLG_PEAK_NITS * scene_light**HLG_GAMMA


@cache
def _build_tone_table(transfer: int, black_level: int, white_level: int) -> np.ndarray:
    """Return a lookup table (uint8 [256]) from HDR code values with `transfer` to full-range SDR code values.

    `black_level` and `white_level` are the HDR code values of the signals 0 and 1.
    """
    signal = np.clip((np.arange(256) - black_level) / (white_level - black_level), 0, 1)
    luminance = _convert_signal_to_nits(signal, transfer) / WHITE_NITS
    excess_luminance = np.maximum(luminance - KNEE_LUMINANCE, 0)
    compressed_luminance = np.minimum(luminance, KNEE_LUMINANCE) + excess_luminance / (
        1 + excess_luminance / (1 - KNEE_LUMINANCE)
    )
    return np.round(255 * compressed_luminance ** (1 / DISPLAY_GAMMA)).astype(np.uint8)


def tone_map_planes(planes: Sequence[np.ndarray], transfer: int, primaries: int) -> YuvImage:
    """Map limited-range 4:2:0 `planes` with BT.2020's matrix to standard range and BT.709's primaries.

    `transfer` and `primaries` are H.273 codes; unknown primaries count as BT.2020's. Color is mapped at the chroma's
    resolution, and luma only adds the detail.
    """
    import cv2

    luma, u, v = planes
    height, width = luma.shape
    subsampled_luma = cv2.resize(luma, u.shape[::-1], interpolation=cv2.INTER_LINEAR)
    hdr_rgb = cv2.transform(cv2.merge([subsampled_luma, u, v]), get_yuv_to_rgb_matrix(BT2020, is_full_range=False))
    rgb = cv2.LUT(hdr_rgb, _build_tone_table(transfer, black_level=0, white_level=255))
    to_rgb = get_yuv_to_rgb_matrix(BT709, is_full_range=True)
    # The matrix is for linear light. Its rows sum to 1, so it also holds for code values near gray, as skin's are.
    gamut_matrix = compute_gamut_matrix(primaries if primaries in CHROMATICITIES else BT2020_PRIMARIES)
    to_yuv = np.linalg.inv(to_rgb[:, :3]) @ gamut_matrix
    mapped_luma, u, v = cv2.split(cv2.transform(rgb, np.column_stack([to_yuv, [0, 128, 128]])))
    # A saturated color's luma deviates from the tone curve for gray, so that offset is added to the full-size luma.
    gray_table = _build_tone_table(transfer, black_level=16, white_level=235)
    luma_offset = cv2.addWeighted(mapped_luma, 1, cv2.LUT(subsampled_luma, gray_table), -1, 128)
    luma_offset = cv2.resize(luma_offset, (width, height), interpolation=cv2.INTER_LINEAR)
    return YuvImage((cv2.addWeighted(cv2.LUT(luma, gray_table), 1, luma_offset, 1, -128), u, v), to_rgb)
