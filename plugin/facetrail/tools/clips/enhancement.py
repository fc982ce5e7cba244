"""Image transforms that make faces detectable despite low contrast, transparency or interlacing.

Every result has the size of its input, so a face has the same coordinates in both.
"""

import cv2
import numpy as np

from facetrail.core.types import YuvImage
from facetrail.video.alpha import NEUTRAL_CHROMA, OPAQUE_ALPHA
from facetrail.video.yuv import BT601, get_yuv_to_rgb_matrix

# A frame whose luma spans fewer levels is stretched. On training portraits the detector found all faces at a third of
# the full contrast, and missed up to a third of them at a sixth.
LOW_CONTRAST_LEVELS = 64
# With these, CLAHE recovered 92% or more of training portraits at down to 1/60 of their contrast, dark or bright, alone
# or beside normal content. 8 x 8 tiles distorted large faces, and one global histogram missed small ones.
CLAHE_TILES = (4, 4)
CLAHE_CLIP_LIMIT = 40
# Combing is measured in square blocks of this side, about half of the smallest face that fields can show.
COMBING_BLOCK_PX = 16
# In a combed block, adjacent rows differ by this many levels more than rows of one field do. In progressive footage,
# adjacent rows are the more alike.
MIN_COMBING_LEVELS = 5
MID_GRAY = 128


def has_low_contrast(image: YuvImage) -> bool:
    """Return whether the luma of `image` spans fewer than LOW_CONTRAST_LEVELS levels, as it does in a fade."""
    return int(np.ptp(image.planes[0])) < LOW_CONTRAST_LEVELS


def stretch_contrast(image: YuvImage) -> YuvImage:
    """Return a grayscale image whose luma is scaled linearly to the full range."""
    luma = np.ascontiguousarray(image.planes[0])
    return _make_grayscale_image(cv2.normalize(luma, np.empty_like(luma), 0, 255, cv2.NORM_MINMAX))


def equalize_locally(image: YuvImage) -> YuvImage:
    """Return a grayscale image of the luma of `image` after contrast-limited adaptive histogram equalization."""
    clahe = cv2.createCLAHE(CLAHE_CLIP_LIMIT, CLAHE_TILES)
    return _make_grayscale_image(clahe.apply(np.ascontiguousarray(image.planes[0])))


def composite_over_gray(image: YuvImage, alpha: np.ndarray) -> YuvImage:
    """Return the luma over a mid-gray background, which shows a face that is drawn in `alpha` (uint8 [H, W]) alone."""
    opacity = alpha.astype(np.float32) / OPAQUE_ALPHA
    luma = opacity * image.planes[0] + (1 - opacity) * MID_GRAY
    return _make_grayscale_image(luma.round().astype(np.uint8))


def has_combing(image: YuvImage) -> bool:
    """Return whether any block of `image` has interlacing artifacts (see MIN_COMBING_LEVELS).

    The stream's flag is ignored, because re-encoded interlaced footage is often flagged as progressive.
    """
    luma = np.ascontiguousarray(image.planes[0])
    block_row_count = (luma.shape[0] - 2) // COMBING_BLOCK_PX
    block_column_count = luma.shape[1] // COMBING_BLOCK_PX
    if block_row_count < 1 or block_column_count < 1:
        return False
    height = block_row_count * COMBING_BLOCK_PX
    luma = luma[:, : block_column_count * COMBING_BLOCK_PX]

    def compute_block_differences(row_offset: int) -> np.ndarray:
        """Return the mean absolute difference, in each block, between rows that are `row_offset` apart."""
        differences = cv2.absdiff(luma[:height], luma[row_offset : row_offset + height])
        return cv2.resize(differences, (block_column_count, block_row_count), interpolation=cv2.INTER_AREA)

    return int(cv2.subtract(compute_block_differences(1), compute_block_differences(2)).max()) >= MIN_COMBING_LEVELS


def split_fields(image: YuvImage) -> list[YuvImage]:
    """Return the top and the bottom field, each interpolated to the frame's height."""
    fields = []
    for first_row in (0, 1):
        planes = [cv2.resize(np.ascontiguousarray(plane[first_row::2]), plane.shape[::-1]) for plane in image.planes]
        fields.append(YuvImage(planes, image.yuv_to_rgb))
    return fields


def _make_grayscale_image(luma: np.ndarray) -> YuvImage:
    """Return a full-range image with `luma` (uint8 [H, W]) and neutral chroma."""
    height, width = luma.shape
    chroma = np.full(((height + 1) // 2, (width + 1) // 2), NEUTRAL_CHROMA, np.uint8)
    return YuvImage((luma, chroma, chroma), get_yuv_to_rgb_matrix(BT601, is_full_range=True))
