"""Landmark prediction with the small tracking network, for the frames between keyframes."""

from collections.abc import Sequence

import numpy as np

from facetrail.align.aligner import Aligner, compute_affine_camera_solver
from facetrail.align.alignment_records import set_points_and_roi
from facetrail.core.requests import BatchOperation, Task, submit_request
from facetrail.core.roi_geometry import ROI_COLUMN_COUNT, compute_crop_to_image
from facetrail.model.backend import InferenceFunction
from facetrail_kernels.compilation import jit_cached
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import Array
from facetrail_kernels.frames import FrameBatch


def make_prediction_dtype(landmark_count: int) -> np.dtype:
    """Return the record type of the tracking network's result for one face. Its fields are those of an alignment."""
    fields = [
        ("roi", "f8", ROI_COLUMN_COUNT),
        ("points_px", "f4", (landmark_count, 2)),
        ("visibility", "f4", landmark_count),
        ("score", "f4"),
    ]
    return np.dtype(fields, align=True)


@jit_cached
def _set_points_and_rois(
    predictions: np.ndarray, crop_rois: np.ndarray, shapes: np.ndarray, down_axis_weights: np.ndarray
) -> None:
    """Set the landmarks and ROIs of `predictions` [N] from their `shapes` [N, L, 3] in the crops of `crop_rois` [N, 4].

    The sum of a face's points with `down_axis_weights` [L] is the head's downward axis, which gives the roll.
    """
    for n in range(len(predictions)):
        down_x = down_y = 0.0
        for i in range(len(down_axis_weights)):
            down_x += down_axis_weights[i] * shapes[n, i, 0]
            down_y += down_axis_weights[i] * shapes[n, i, 1]
        set_points_and_roi(predictions[n], crop_rois[n], shapes[n], np.arctan2(-down_x, down_y))


class LandmarkPredictor:
    """Runs the tracking `network` on luma crops with a side of `crop_px`, on the device and scheme of `aligner`."""

    def __init__(self, aligner: Aligner, network: InferenceFunction, crop_px: int) -> None:
        self._device = aligner.backend.device
        self._network = network
        self._crop_px = crop_px
        self._prediction_dtype = make_prediction_dtype(len(aligner.scheme))
        face_mm = self._device.to_host(aligner.cascade.face_mm)
        self._down_axis_weights = compute_affine_camera_solver(face_mm)[:, 1].astype(np.float32)
        batch_size = aligner.backend.get_batch_size(crop_px, crop_px)
        self._operation = BatchOperation("follower", batch_size, self._start_batch, self._finish_batch)

    def predict_landmarks(self, frames: FrameBatch, rois: np.ndarray) -> Task[np.ndarray]:
        """Return a task that computes the prediction records [N] for one ROI [N, 4] in each of N frames, with N > 0."""
        return submit_request(self._operation, frames, rois)

    def _start_batch(self, frames: FrameBatch, rois: np.ndarray) -> Sequence[Array]:
        """Crop `rois` [N, 4] and run the network. Return the shapes [N, L, 3] and face scores [N], on the device."""
        side_px = self._crop_px
        crops = crop_frames(
            self._device, frames, compute_crop_to_image(rois, side_px), side_px, side_px, luma_only=True
        )
        with self._device.profile_step("follower"):
            return self._network(crops)

    def _finish_batch(
        self, _frames: FrameBatch, rois: np.ndarray, shapes: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Return the prediction records [N] for the arguments and outputs of `_start_batch`, on the host."""
        predictions = np.empty(len(rois), self._prediction_dtype)
        _set_points_and_rois(predictions, np.ascontiguousarray(rois), shapes, self._down_axis_weights)
        predictions["visibility"] = shapes[..., 2]
        predictions["score"] = scores
        return predictions
