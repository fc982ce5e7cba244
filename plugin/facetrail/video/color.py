"""Conversion of standard-range RGB from other primaries, or from an ICC profile, to sRGB (BT.709's primaries)."""

import io
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from av.video.reformatter import ColorTrc

from facetrail.core.types import ColorTransform

if TYPE_CHECKING:
    from PIL import Image, ImageCms

D65 = 0.3127, 0.3290
ILLUMINANT_C = 0.310, 0.316
P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
BT709_PRIMARIES = 1
BT2020_PRIMARIES = 9
# The xy chromaticities of red, green, blue and white, by their code in ITU-T H.273. BT.601's (5 to 7) and EBU
# 3213's (22) are absent: they are within 0.02 of BT.709's, and are treated as equal to them.
CHROMATICITIES = {
    BT709_PRIMARIES: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), D65),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080), ILLUMINANT_C),  # NTSC of 1953
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), ILLUMINANT_C),  # film
    BT2020_PRIMARIES: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65),
    11: (*P3, (0.314, 0.351)),  # DCI-P3
    12: (*P3, D65),  # Display P3
}
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
DISPLAY_GAMMA = 2.4  # of ITU-R BT.1886, for every transfer function that is not listed
GAMMA_BY_TRANSFER: dict[int, float] = {
    ColorTrc.GAMMA22: 2.2,
    ColorTrc.GAMMA28: 2.8,
    ColorTrc.LINEAR: 1.0,
    ColorTrc.SMPTE428: 2.6,
}
LINEAR_WHITE = 65535  # the value of white in 16-bit linear light
MAX_GRAY_CHANNEL_RANGE = 4  # limits the difference between the channels of a gray pixel, from YUV rounding
CACHED_PROFILE_COUNT = 8  # limits the cached ICC transforms; the images of one directory come from a few cameras
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # Pillow's mode for each ICC color space


@cache
def compute_gamut_matrix(primaries: int) -> np.ndarray:
    """Return the [3, 3] matrix from linear RGB with `primaries`, a key of CHROMATICITIES, to linear BT.709."""
    return np.linalg.solve(_compute_cone_matrix(BT709_PRIMARIES), _compute_cone_matrix(primaries))


def _compute_cone_matrix(primaries: int) -> np.ndarray:
    """Return the [3, 3] matrix from linear RGB with `primaries` to Bradford cone responses, in which white is 1."""
    x, y = np.array(CHROMATICITIES[primaries]).T
    cone_responses = BRADFORD @ (np.array([x, y, 1 - x - y]) / y)
    relative_responses = cone_responses[:, :3] / cone_responses[:, 3:]
    return relative_responses * np.linalg.solve(relative_responses, np.ones(3))


def create_color_transform(primaries: int, transfer: int, icc_profile: bytes | None) -> ColorTransform | None:
    """Return a function that converts RGB (uint8 [H, W, 3]) to sRGB, or None if no conversion is needed.

    `primaries` and `transfer` are H.273 codes, which `icc_profile` overrides.
    """
    if icc_profile:
        return partial(_apply_icc_profile, icc_profile)
    if primaries in CHROMATICITIES and primaries != BT709_PRIMARIES:
        return partial(_convert_primaries, primaries, transfer)
    return None


def convert_cmyk_to_srgb(image: Image.Image) -> np.ndarray:
    """Return a CMYK `image` as uint8 [H, W, 3], through its ICC profile if it has a valid one."""
    transform = _build_icc_transform(image.info.get("icc_profile") or b"")
    if transform is None or transform.input_mode != "CMYK":
        return np.asarray(image.convert("RGB"))
    return np.asarray(transform.apply(image))


def _convert_primaries(primaries: int, transfer: int, rgb: np.ndarray) -> np.ndarray:
    """Convert `rgb` (uint8 [H, W, 3]) from `primaries` to BT.709's, and return it with the same `transfer` function.

    Colors outside BT.709's gamut are clipped.
    """
    import cv2

    to_linear, from_linear = _build_transfer_tables(transfer)
    return cv2.LUT(cv2.transform(cv2.LUT(rgb, to_linear), compute_gamut_matrix(primaries)), from_linear)


@cache
def _build_transfer_tables(transfer: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables from 8-bit code values to 16-bit linear light (uint16 [256]) and back (uint8 [65536])."""
    signal = np.arange(511) / 510  # the 256 code values, and the midpoints between them
    if transfer == ColorTrc.IEC61966_2_1:
        linear_light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        linear_light = signal ** GAMMA_BY_TRANSFER.get(transfer, DISPLAY_GAMMA)
    to_linear = np.round(LINEAR_WHITE * linear_light[::2]).astype(np.uint16)
    from_linear = np.searchsorted(LINEAR_WHITE * linear_light[1::2], np.arange(LINEAR_WHITE + 1)).astype(np.uint8)
    return to_linear, from_linear


def _apply_icc_profile(icc_profile: bytes, rgb: np.ndarray) -> np.ndarray:
    """Return `rgb` (uint8 [H, W, 3]) converted from `icc_profile` to sRGB.

    `rgb` is returned unchanged if the profile is invalid, is for CMYK, or is for grayscale while `rgb` has color.
    """
    from PIL import Image

    transform = _build_icc_transform(icc_profile)
    if transform is None or transform.input_mode == "CMYK":
        return rgb
    # A gray profile on a color image is invalid, and would remove its colors.
    if transform.input_mode == "L" and np.ptp(rgb, axis=2).max() > MAX_GRAY_CHANNEL_RANGE:
        return rgb
    return np.array(transform.apply(Image.fromarray(rgb).convert(transform.input_mode)))


@lru_cache(CACHED_PROFILE_COUNT)
def _build_icc_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None for an invalid profile, which viewers ignore too."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = PROFILE_MODES[profile.profile.xcolor_space]
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, ImageCms.PyCMSError:
        return None
