"""The data types that pass from the decoder to the pipeline, and from the pipeline to the writers."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

NO_FACE = -1  # the `face_id` of the placeholder row of a frame without faces
NO_SHOT = -1  # the `shot` of rows from a table without that column
# The visibility below which a landmark counts as occluded, wherever a binary decision is needed.
VISIBILITY_THRESHOLD = 0.5
# A user-provided detection. `box_px` is left, top, width and height in the table's pixels. `face_id` may be NO_FACE.
BOX_DTYPE = np.dtype([("frame", "i8"), ("face_id", "i4"), ("box_px", "f8", 4)])


def hash_boxes(boxes: np.ndarray | None) -> str | None:
    """Return the hexadecimal SHA-256 digest of the user-provided `boxes`, or None if `boxes` is None."""
    return None if boxes is None else hashlib.sha256(boxes.tobytes()).hexdigest()


type ColorTransform = Callable[[np.ndarray], np.ndarray]  # takes and returns uint8 [H, W, 3]


class YuvImage(NamedTuple):
    """An 8-bit YUV 4:2:0 image, with the conversions that are needed to display it."""

    planes: Sequence[np.ndarray]  # uint8: Y [H, W], then U and V [ceil(H / 2), ceil(W / 2)]
    yuv_to_rgb: np.ndarray  # float32 [3, 4]: the affine matrix from YUV to RGB
    # uint8 [H, W], on the host; None if every pixel is opaque. The planes hold the stored colors, not premultiplied,
    # except that pixels with alpha 0 are black: their colors must be erased before chroma is subsampled.
    alpha: np.ndarray | None = None
    # Converts the image's RGB to sRGB; None if that is sRGB or BT.709 already. It is applied only to output images.
    srgb_transform: ColorTransform | None = None


class Frame(NamedTuple):
    """A decoded video frame."""

    frame_index: int  # from 0, in presentation order
    time_s: float
    image: YuvImage  # rotated and flipped for display, at the size of the first frame


class Segment(NamedTuple):
    """A time range of a video.

    It starts after the first frame at or past `start_s`, and ends with the first frame at or past `end_s`.
    """

    start_s: float = -math.inf
    end_s: float = math.inf


class Rows(NamedTuple):
    """The results of complete frames: R rows of L landmarks, sorted by frame and then by face id.

    A frame without faces has one placeholder row, whose `face_id` is NO_FACE and whose measurements are NaN.
    """

    frame: np.ndarray  # int64 [R]: the frame index
    time_s: np.ndarray  # float64 [R]
    face_id: np.ndarray  # int32 [R]
    score: np.ndarray  # float32 [R]: the face score
    points_px: np.ndarray  # float32 [R, L, 2]
    visibility: np.ndarray  # float32 [R, L]
    angles_deg: np.ndarray  # float32 [R, 3]: pitch, yaw, roll
    place_mm: np.ndarray  # float32 [R, 3]: the head's translation in camera coordinates
    quality: np.ndarray  # float32 [R]; NaN if the model does not estimate it
    pupils_px: np.ndarray  # float32 [R, 2, 2]: the right pupil, then the left; NaN if the model has no pupils
    shot: np.ndarray  # int32 [R]: the shot index, or NO_SHOT

    def take(self, rows: np.ndarray | slice) -> Rows:
        """Return the rows that `rows` selects, which is an index array, a boolean mask or a slice."""
        return Rows(*(column[rows] for column in self))

    @property
    def frame_count(self) -> int:
        """The number of distinct frames."""
        return int(np.count_nonzero(np.diff(self.frame, prepend=-1)))

    @property
    def box_px(self) -> np.ndarray:
        """The bounding boxes [R, 4] of the landmarks: left, top, width and height."""
        coordinates_px = np.ascontiguousarray(self.points_px.mT)  # NumPy reduces fastest along the last axis
        top_left_px = coordinates_px.min(2)
        return np.hstack([top_left_px, coordinates_px.max(2) - top_left_px])

    @staticmethod
    def empty(landmark_count: int) -> Rows:
        """Return zero rows, with the dtypes and shapes of results that have `landmark_count` landmarks."""
        return Rows(
            frame=np.zeros(0, np.int64),
            time_s=np.zeros(0, np.float64),
            face_id=np.zeros(0, np.int32),
            score=np.zeros(0, np.float32),
            points_px=np.zeros((0, landmark_count, 2), np.float32),
            visibility=np.zeros((0, landmark_count), np.float32),
            angles_deg=np.zeros((0, 3), np.float32),
            place_mm=np.zeros((0, 3), np.float32),
            quality=np.zeros(0, np.float32),
            pupils_px=np.zeros((0, 2, 2), np.float32),
            shot=np.zeros(0, np.int32),
        )

    @staticmethod
    def join(batches: Iterable[Rows]) -> Rows:
        """Return the concatenation of `batches`, which must not be empty."""
        return Rows(*map(np.concatenate, zip(*batches, strict=True)))


def filter_faces(rows: Rows, keep_mask: np.ndarray) -> Rows:
    """Return the faces of `rows` that `keep_mask` [R] selects, sorted by frame and then by face id.

    A frame with no remaining face gets a placeholder row.
    """
    keep_mask = keep_mask & (rows.face_id != NO_FACE)
    is_first_of_frame = np.append(True, np.diff(rows.frame) > 0)
    is_placeholder = is_first_of_frame & ~np.isin(rows.frame, rows.frame[keep_mask])
    face_ids = np.where(is_placeholder, np.int32(NO_FACE), rows.face_id)
    row_indices = np.flatnonzero(keep_mask | is_placeholder)
    row_indices = row_indices[np.lexsort((face_ids[row_indices], rows.frame[row_indices]))]
    filtered_rows = rows._replace(face_id=face_ids).take(row_indices)
    for column in filtered_rows:
        if column.dtype == np.float32:
            column[is_placeholder[row_indices]] = np.nan
    return filtered_rows


def estimate_focal_length_px(width_px: float, height_px: float) -> float:
    """Return OpenFace's default focal length for `width_px` x `height_px`, so that distances match its tables."""
    return (500 * width_px / 640 + 500 * height_px / 480) / 2


def estimate_pupil_visibility(rows: Rows) -> np.ndarray:
    """Return the visibility [R, 2] of the landmark nearest to each pupil. Tables store no pupil visibility."""
    offsets_px = rows.points_px[:, None] - rows.pupils_px[:, :, None]
    nearest_indices = np.hypot(offsets_px[..., 0], offsets_px[..., 1]).argmin(2)
    return np.take_along_axis(rows.visibility, nearest_indices, 1)


def get_confidence(rows: Rows) -> np.ndarray:
    """Return each row's quality [R], or its score if the model does not estimate quality."""
    return np.where(np.isnan(rows.quality), rows.score, rows.quality)
