"""Arithmetic on straight (not premultiplied) 8-bit alpha that keeps transparent pixels' colors out of a result."""

from collections.abc import Sequence

import numpy as np

OPAQUE_ALPHA = 255
NEUTRAL_CHROMA = 128
# Keeps the divisor of a weighted mean above zero. It is far below the minimum nonzero weight, which is 1/64.
MIN_WEIGHT = 1e-6


def discard_opaque_alpha(alpha: np.ndarray) -> np.ndarray | None:
    """Return `alpha` (uint8 [H, W]), or None if every pixel is opaque."""
    if alpha.min() == OPAQUE_ALPHA:
        return None
    return alpha


def subsample_planes(planes: Sequence[np.ndarray], alpha: np.ndarray, black_level: int) -> list[np.ndarray]:
    """Convert Y, U and V (uint8 [H, W] each) from 4:4:4 to 4:2:0, with each pixel's chroma weighted by its alpha.

    Returns uint8 Y [H, W], U and V [ceil(H / 2), ceil(W / 2)]. Pixels whose `alpha` (uint8 [H, W]) is 0 get the luma
    `black_level`, and have no weight in the chroma of their 2x2 block.
    """
    luma, *chroma_planes = planes
    weights = alpha.astype(np.float32)
    block_weights = np.maximum(_average_blocks(weights), MIN_WEIGHT)
    output_planes = [np.where(alpha == 0, np.uint8(black_level), luma)]
    for plane in chroma_planes:
        weighted_chroma = (plane.astype(np.float32) - NEUTRAL_CHROMA) * weights
        output_planes.append(_quantize_chroma(_average_blocks(weighted_chroma) / block_weights))
    return output_planes


def upsample_chroma(chroma_planes: Sequence[np.ndarray], alpha: np.ndarray) -> list[np.ndarray]:
    """Interpolate 4:2:0 chroma planes to the size of `alpha`, with each sample weighted by its block's alpha.

    `alpha` is uint8 [H, W]. Each plane is uint8 [ceil(H / 2), ceil(W / 2)], and each returned plane uint8 [H, W].
    """
    import cv2

    height, width = alpha.shape
    block_weights = _average_blocks(alpha.astype(np.float32))
    weights = np.maximum(cv2.resize(block_weights, None, fx=2, fy=2), MIN_WEIGHT)
    output_planes = []
    for plane in chroma_planes:
        weighted_chroma = (plane.astype(np.float32) - NEUTRAL_CHROMA) * block_weights
        output_planes.append(_quantize_chroma(cv2.resize(weighted_chroma, None, fx=2, fy=2) / weights)[:height, :width])
    return output_planes


def composite_over_black(rgb: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """Return `rgb` (uint8 [H, W, 3]) as it is displayed on a black background: `rgb` itself if `alpha` is None."""
    if alpha is None:
        return rgb
    return ((rgb * alpha[..., None].astype(np.uint16) + OPAQUE_ALPHA // 2) // OPAQUE_ALPHA).astype(np.uint8)


def quantize_by_alpha(rgb: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Reduce `rgb` (uint8 [H, W, 3]) to the precision that is visible through `alpha`.

    A pixel with alpha `a` keeps `a + 1` levels per channel: an opaque one is unchanged and a transparent one is black.
    """
    divisor = np.maximum(alpha, 1)[..., None]
    premultiplied = composite_over_black(rgb, alpha).astype(np.uint16)
    return ((premultiplied * OPAQUE_ALPHA + divisor // 2) // divisor).astype(np.uint8)


def _average_blocks(plane: np.ndarray) -> np.ndarray:
    """Return the mean of each 2x2 block of `plane` [H, W]. An odd H or W is padded by repeating the edge."""
    import cv2

    height, width = plane.shape
    padded = np.pad(plane, [(0, height % 2), (0, width % 2)], "edge")
    return cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _quantize_chroma(signed_chroma: np.ndarray) -> np.ndarray:
    """Return float `signed_chroma`, which is centered on 0, as uint8 centered on NEUTRAL_CHROMA."""
    return (signed_chroma + (NEUTRAL_CHROMA + 0.5)).clip(0, 255).astype(np.uint8)
