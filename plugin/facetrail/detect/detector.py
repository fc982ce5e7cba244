"""Runs the detector network on crops of frames. Only the best cells of its output are copied from the device.

A scored ROI is a row [5]: the four columns of an ROI, and its logit.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from facetrail.core.matching import suppress_non_maxima
from facetrail.core.requests import BatchOperation, Request, Task, submit_request
from facetrail.core.roi_geometry import (
    ROI_COLUMN_COUNT,
    ROI_ROLL,
    ROI_SIDE,
    ROI_X,
    ROI_Y,
    UPSIDE_DOWN_OFFSET_NORMALIZED,
    compute_crop_to_image,
)
from facetrail.model.backend import Backend
from facetrail_kernels.compilation import jit_cached
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import Array
from facetrail_kernels.frames import FrameBatch

# The columns of a scored ROI.
ROI_COLUMNS = slice(ROI_COLUMN_COUNT)
LOGIT_COLUMN = ROI_COLUMN_COUNT
SCORED_ROI_COLUMN_COUNT = ROI_COLUMN_COUNT + 1

# The channels of the network's prediction for a cell. The offsets and the side are in cells.
LOGIT_CHANNEL = 0
X_OFFSET_CHANNEL = 1
Y_OFFSET_CHANNEL = 2
LOG_SIDE_CHANNEL = 3
ROLL_CHANNEL = 4
CHANNEL_COUNT = 5

CELL_PX = 8  # the network's stride: the side of an output cell, in input pixels
INPUT_MULTIPLE_PX = 16  # an input's width and height are multiples of this, the stride of the network's coarsest layer
SIDE_RANGE_PX = (16.0, 80.0)  # the ROI sides, in input pixels, that the network is trained to detect
SCALED_MIN_FACE_PX = 19  # the size in the finest pyramid level of a face of `min_face_px`
PYRAMID_SCALE_FACTOR = 4  # the ratio between the scales of two successive pyramid levels
MAX_SIDE_FRAME_RATIO = 1.4  # the pyramid covers ROI sides of up to this multiple of the frame's shorter side
MIN_SIDE_FRACTION = 0.8  # the minimum ROI side as a fraction of `min_face_px`, which users measure with the forehead
CELLS_PER_CANDIDATE = 16  # limits an input's candidates to one for this many cells; no crowd is as dense
MIN_CANDIDATE_COUNT = 8  # the number of candidates from an input that is too small for that limit
NON_PEAK_PENALTY = 100  # subtracted from the logit of a cell that is no local maximum, so that all maxima rank first
RESCORE_CROP_PX = 80  # the side of a crop in which a candidate is scored again
RESCORE_CENTER_CELLS = [44, 45, 54, 55]  # the flat indices of the central four of its 10 x 10 cells


def _make_rescore_transform(
    roi_side_px: int, x_sign: int, y_sign: int, upward_offset_normalized: float = 0
) -> np.ndarray:
    """Return the matrix [3, 3] from a rescoring crop's pixels to offsets from an ROI's center, in ROI sides.

    The ROI spans `roi_side_px` pixels of the crop. A sign of -1 flips that axis. The crop's center lies
    `upward_offset_normalized` ROI sides above the ROI's.
    """
    scales = np.array([x_sign, y_sign]) / roi_side_px
    translation = -scales * (RESCORE_CROP_PX - 1) / 2 - [0, upward_offset_normalized]
    return np.vstack([np.column_stack([np.diag(scales), translation]), [0, 0, 1]])


# The rescoring crops show a candidate at sizes that the network detects well.
RESCORE_TRANSFORMS = np.array(
    [
        _make_rescore_transform(roi_side_px=40, x_sign=1, y_sign=1),  # upright
        _make_rescore_transform(roi_side_px=28, x_sign=-1, y_sign=1),  # smaller, and flipped horizontally
        # Rotated by 180 degrees, for an upside-down face with the same eye positions.
        _make_rescore_transform(
            roi_side_px=36, x_sign=-1, y_sign=-1, upward_offset_normalized=UPSIDE_DOWN_OFFSET_NORMALIZED
        ),
    ]
)


class DetectorInput(NamedTuple):
    """One input image of the network: a scaled and possibly rotated rectangle of a frame."""

    frame_index: int
    height: int  # in input pixels
    width: int
    input_to_image: tuple[float, ...]  # the affine matrix [2, 3] from input pixels to frame pixels, in row-major order


class Detections(NamedTuple):
    """N candidate faces in a batch of frames."""

    frame_index: np.ndarray  # [N]
    rois: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N], from 0 to 1

    def take(self, indices: np.ndarray) -> Detections:
        """Return the detections that `indices`, an index array or a mask, selects."""
        return Detections(*(column[indices] for column in self))


def build_pyramid(
    frame_index: int, frame_size_px: Iterable[float], min_face_px: float, quarter_turns: int = 0
) -> list[DetectorInput]:
    """Return the inputs that cover a full frame at every face size from `min_face_px` up, the finest level first.

    `frame_size_px` is the width and height. The inputs show faces upright that are rotated clockwise by
    `quarter_turns`, from 0 to 3, times 90 degrees.
    """
    width_px, height_px = frame_size_px
    cos, sin = ((1, 0), (0, 1), (-1, 0), (0, -1))[quarter_turns]
    scale = min_face_px / SCALED_MIN_FACE_PX  # frame pixels per input pixel
    levels = []
    while True:
        # Negating twice turns the floor division into a ceiling division.
        width, height = (
            INPUT_MULTIPLE_PX * -int(-length_px // (INPUT_MULTIPLE_PX * scale)) for length_px in (width_px, height_px)
        )
        if cos == 0:
            width, height = height, width
        # The center of the input's first pixel lies in the corner of the frame that the rotation selects.
        inset_px = (scale - 1) / 2
        origin_x = inset_px if cos - sin > 0 else width_px - 1 - inset_px
        origin_y = inset_px if cos + sin > 0 else height_px - 1 - inset_px
        input_to_image = cos * scale, -sin * scale, origin_x, sin * scale, cos * scale, origin_y
        levels.append(DetectorInput(frame_index, height, width, input_to_image))
        if SIDE_RANGE_PX[1] * scale > MAX_SIDE_FRAME_RATIO * min(width_px, height_px):
            return levels
        scale *= PYRAMID_SCALE_FACTOR


@jit_cached
def _decode_predictions(
    column_count: int, input_to_image: np.ndarray, cell_indices: np.ndarray, predictions: np.ndarray
) -> np.ndarray:
    """Return the scored ROIs [N, K, 5], in frame pixels, for the network's `predictions` [N, 5, K].

    `cell_indices` [N, K] are flat indices in a grid of `column_count` columns. `input_to_image` [N, 2, 3] holds the
    inputs' affine matrices.
    """
    scored_rois = np.empty((*cell_indices.shape, SCORED_ROI_COLUMN_COUNT))
    for n, affine in enumerate(input_to_image):
        scale = np.hypot(affine[0, 0], affine[1, 0])
        rotation_rad = np.arctan2(affine[1, 0], affine[0, 0])
        for k, scored_roi in enumerate(scored_rois[n]):
            row, column = divmod(cell_indices[n, k], column_count)
            prediction = predictions[n, :, k]
            x = (column + prediction[X_OFFSET_CHANNEL] + 0.5) * CELL_PX - 0.5
            y = (row + prediction[Y_OFFSET_CHANNEL] + 0.5) * CELL_PX - 0.5
            for axis in range(ROI_X, ROI_Y + 1):
                scored_roi[axis] = affine[axis, 0] * x + affine[axis, 1] * y + affine[axis, 2]
            scored_roi[ROI_SIDE] = np.exp(prediction[LOG_SIDE_CHANNEL]) * CELL_PX * scale
            scored_roi[ROI_ROLL] = prediction[ROLL_CHANNEL] + rotation_rad
            scored_roi[LOGIT_COLUMN] = prediction[LOGIT_CHANNEL]
    return scored_rois


class Detector:
    """Detects and rescores candidate faces with the detector network of `backend`. Its methods are tasks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Requests are batched by the identity of their operation, so each input size reuses one.
        self._get_operation = lru_cache(maxsize=64)(self._create_operation)
        self._rescore_operation = self._create_operation(
            RESCORE_CROP_PX, RESCORE_CROP_PX, backend.device.to_device(RESCORE_CENTER_CELLS)
        )

    def _create_operation(self, height: int, width: int, allowed_cells: Array | None = None) -> BatchOperation:
        """Return the operation from frames [N] and affine matrices [N, 2, 3] to scored ROIs [N, K, 5].

        The inputs are `height` x `width`. With `allowed_cells`, K is 1: the best of the cells with those flat indices.
        """

        def finish_batch(_frames: FrameBatch, *arrays: np.ndarray) -> np.ndarray:
            """Decode the matrices, cell indices and predictions in `arrays` on the host."""
            return _decode_predictions(width // CELL_PX, *map(np.ascontiguousarray, arrays))

        start_batch = partial(self._start_batch, height, width, allowed_cells)
        return BatchOperation("detector", self._backend.get_batch_size(height, width), start_batch, finish_batch)

    def _start_batch(
        self, height: int, width: int, allowed_cells: Array | None, frames: FrameBatch, input_to_image: np.ndarray
    ) -> list[Array]:
        """Start the network on crops of `frames` [N]. Return the best cells [N, K] and their predictions [N, 5, K]."""
        device = self._backend.device
        with device.profile_step("detect"):
            [outputs] = self._backend.detector(crop_frames(device, frames, input_to_image, height, width))
            predictions = outputs.reshape(len(frames), CHANNEL_COUNT, -1)
            if allowed_cells is None:
                cell_indices = self._select_best_cells(outputs[:, LOGIT_CHANNEL])
            else:
                cell_indices = allowed_cells[predictions[:, LOGIT_CHANNEL, allowed_cells].argmax(1)][:, None]
            return [cell_indices, device.xp.take_along_axis(predictions, cell_indices[:, None], 2)]

    def _select_best_cells(self, logits: Array) -> Array:
        """Return the flat indices [N, K], unordered, of the highest `logits` [N, H, W]. Local maxima take priority."""
        xp = self._backend.device.xp
        input_count, row_count, column_count = logits.shape
        padded_logits = xp.full((input_count, row_count + 2, column_count + 2), -np.inf, np.float32)
        padded_logits[:, 1:-1, 1:-1] = logits
        vertical_max = xp.maximum(xp.maximum(padded_logits[:, :-2], padded_logits[:, 2:]), padded_logits[:, 1:-1])
        local_max = xp.maximum(xp.maximum(vertical_max[..., :-2], vertical_max[..., 2:]), vertical_max[..., 1:-1])
        sort_keys = -logits.astype(np.float64)
        sort_keys = xp.where(logits < local_max, sort_keys + NON_PEAK_PENALTY, sort_keys).reshape(input_count, -1)
        cell_count = row_count * column_count
        candidate_count = min(cell_count, max(MIN_CANDIDATE_COUNT, cell_count // CELLS_PER_CANDIDATE))
        return xp.argpartition(sort_keys, candidate_count - 1, 1)[:, :candidate_count]

    def detect_faces(
        self, frames: FrameBatch, inputs: Iterable[DetectorInput], min_face_px: float, min_score: float
    ) -> Task[Detections]:
        """Run the network on `inputs`, which refer to `frames`, and return the detections in the order of their frames.

        They score above `min_score`, have an ROI side of at least MIN_SIDE_FRACTION times `min_face_px`, and have
        passed non-maximum suppression.
        """
        inputs_by_size = defaultdict(list)
        for detector_input in inputs:
            inputs_by_size[detector_input.height, detector_input.width].append(detector_input)
        requests = []
        request_frame_indices = []
        for (height, width), same_size_inputs in inputs_by_size.items():
            frame_indices = np.array([detector_input.frame_index for detector_input in same_size_inputs])
            matrices = np.reshape([detector_input.input_to_image for detector_input in same_size_inputs], (-1, 2, 3))
            requests.append(Request(self._get_operation(height, width), (frames[frame_indices], matrices)))
            request_frame_indices.append(frame_indices)
        results = []
        if requests:
            results = yield requests

        min_logit = np.log(min_score / (1 - min_score))
        roi_batches = [np.zeros((0, SCORED_ROI_COLUMN_COUNT))]
        frame_index_batches = [np.zeros(0, int)]
        for frame_indices, scored_rois in zip(request_frame_indices, results, strict=True):
            is_large_enough = scored_rois[..., ROI_SIDE] >= MIN_SIDE_FRACTION * min_face_px
            input_indices, candidate_indices = np.nonzero(
                (scored_rois[..., LOGIT_COLUMN] > min_logit) & is_large_enough
            )
            roi_batches.append(scored_rois[input_indices, candidate_indices])
            frame_index_batches.append(frame_indices[input_indices])
        scored_rois = np.concatenate(roi_batches)
        frame_indices = np.concatenate(frame_index_batches)
        keep_indices = suppress_non_maxima(scored_rois[:, ROI_COLUMNS], scored_rois[:, LOGIT_COLUMN], frame_indices)
        scores = 1 / (1 + np.exp(-scored_rois[keep_indices, LOGIT_COLUMN]))
        return Detections(frame_indices[keep_indices], scored_rois[keep_indices, ROI_COLUMNS], scores)

    def rescore_crops(self, frames: FrameBatch, rois: np.ndarray, include_rotated_180: bool = True) -> Task[np.ndarray]:
        """Score `rois` [N, 4] of `frames` [N] again in the crops of RESCORE_TRANSFORMS.

        Returns scored ROIs [3, N, 5], or [2, N, 5] without `include_rotated_180`, which adds the crop that is rotated
        by 180 degrees. The horizontally flipped crop is always included.
        """
        transforms = RESCORE_TRANSFORMS if include_rotated_180 else RESCORE_TRANSFORMS[:-1]
        if not len(rois):
            return np.zeros((len(transforms), 0, SCORED_ROI_COLUMN_COUNT))
        input_to_image = (compute_crop_to_image(rois, 1) @ transforms[:, None]).reshape(-1, 2, 3)
        scored_rois = yield from submit_request(
            self._rescore_operation, FrameBatch.concatenate([frames] * len(transforms)), input_to_image
        )
        return scored_rois.reshape(len(transforms), -1, SCORED_ROI_COLUMN_COUNT)
