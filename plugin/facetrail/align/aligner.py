"""The aligner, which computes the landmarks, pose and quality of the faces in ROIs of frames."""

import numpy as np

from facetrail.align.alignment_records import LandmarkWeights, fill_alignments, find_unconverged, make_alignment_dtype
from facetrail.align.cascade import Cascade
from facetrail.align.quality import predict_quality
from facetrail.core.requests import BatchOperation, Task, submit_request
from facetrail.core.roi_geometry import compute_crop_to_image, flip_crop_matrices
from facetrail.core.schemes import Scheme
from facetrail.model.backend import Backend
from facetrail.model.bundle import CropConfig
from facetrail.model.thresholds import Thresholds
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import Array
from facetrail_kernels.frames import FrameBatch
from facetrail_kernels.pose import fit_pose

# Limits the faces in a batch that only needs poses.
POSE_BATCH_SIZE = 4096
# The weight of a completely occluded landmark in the pose fit. A landmark's visibility is added to it.
OCCLUDED_POSE_WEIGHT = 0.25
# A face is cropped again only if its face score exceeds this.
MIN_REALIGNMENT_SCORE = 0.02

# A tolerance is a multiple of the limits of `is_off_center`.
# Beyond this one the landmarks are biased towards the crop's size rather than the face's, so the alignment is invalid.
MAX_TOLERANCE = 4.0
# The tolerances after each pass but the last, beyond which a face is cropped again.
DEFAULT_TOLERANCES = (1.0, 1.0, MAX_TOLERANCE, MAX_TOLERANCE)
# The same for a tracked face. With larger ones, a face that jumps would converge on an off-center crop.
TRACKING_TOLERANCES = (1.5,) * 4


def compute_affine_camera_solver(face_mm: np.ndarray) -> np.ndarray:
    """Return the matrix [L, 4] that fits an affine camera to the 3D face model `face_mm` [L, 3] by least squares.

    A face's image points [2, L] times this matrix are the camera [2, 4] that best projects the model onto them.
    """
    return np.linalg.pinv(np.column_stack([face_mm, np.ones(len(face_mm))])).T


class Aligner:
    """Aligns faces with the landmark network of `backend` and with `cascade`.

    The public methods are tasks for the scheduler. Their results are alignment records of `alignment_dtype`.
    """

    def __init__(
        self, backend: Backend, cascade: Cascade, scheme: Scheme, crop_config: CropConfig, thresholds: Thresholds
    ) -> None:
        device = backend.device
        self.backend = backend
        self.cascade = cascade
        self.scheme = scheme
        self.crop_config = crop_config
        self.crop_px = crop_config.crop_px
        self.thresholds = thresholds
        self.landmark_weights = LandmarkWeights.from_scheme(scheme, device.to_host(cascade.face_mm))
        self.alignment_dtype = make_alignment_dtype(len(scheme))
        batch_size = backend.get_batch_size(self.crop_px, self.crop_px)
        self.alignment_operation = BatchOperation(
            "network", batch_size, self._start_alignment_batch, self._finish_alignment_batch
        )
        self._pose_operation = BatchOperation("pose", POSE_BATCH_SIZE, self._start_pose_batch, self._finish_pose_batch)
        self._flip_indices = device.to_device(scheme.flip_indices)
        self._rigid_mask = device.to_device(np.isin(np.arange(len(scheme)), scheme.rigid_indices), np.float32)

    def align_faces(
        self, frames: FrameBatch, rois: np.ndarray, tolerances: tuple[float, ...] = DEFAULT_TOLERANCES
    ) -> Task[np.ndarray]:
        """Return the alignments [N] of one ROI [N, 4] in each of N frames, cropping off-center faces again.

        Each of `tolerances` allows one more pass, over the faces that are off-center by more than it. A face that is
        still beyond MAX_TOLERANCE after the last pass gets the score 0. Neither applies below MIN_REALIGNMENT_SCORE.
        """
        rois = np.array(rois, float)
        alignments = yield from self.align_once(frames, rois)
        for tolerance in tolerances:
            unconverged_indices = find_unconverged(alignments, rois, tolerance, MIN_REALIGNMENT_SCORE)
            if not len(unconverged_indices):
                return alignments
            rois[unconverged_indices] = alignments["roi"][unconverged_indices]
            alignments[unconverged_indices] = yield from self.align_once(
                frames[unconverged_indices], rois[unconverged_indices]
            )
        alignments["score"][find_unconverged(alignments, rois, MAX_TOLERANCE, MIN_REALIGNMENT_SCORE)] = 0
        return alignments

    def align_once(self, frames: FrameBatch, rois: np.ndarray, is_flipped: bool = False) -> Task[np.ndarray]:
        """Return the alignments [N] from a single pass over one ROI [N, 4] in each of N frames.

        With `is_flipped` the crops are flipped horizontally, and only the scores of the alignments are valid.
        """
        if not len(rois):
            return np.empty(0, self.alignment_dtype)
        return (yield from submit_request(self.alignment_operation, frames, rois, np.full(len(rois), is_flipped)))

    def align_crops(self, crops: np.ndarray) -> Task[np.ndarray]:
        """Return the alignments [N] of RGB `crops`, uint8 [N, S, S, 3], in each crop's own pixels."""
        center_px = (self.crop_px - 1) / 2
        crop_rois = np.tile([center_px, center_px, self.crop_px, 0], (len(crops), 1))

        def finish_batch(_crops: np.ndarray, *outputs: np.ndarray) -> np.ndarray:
            """Return the alignments [N] for the `outputs` of `_run_inference`, on the host."""
            return self._convert_inference_outputs(crop_rois, *outputs)

        return submit_request(
            BatchOperation("network", self.alignment_operation.batch_size, self._run_inference, finish_batch), crops
        )

    def estimate_pose_and_quality(
        self, rois: np.ndarray, scores: np.ndarray, log_heatmap_widths: np.ndarray, shapes: np.ndarray
    ) -> Task[np.ndarray]:
        """Return alignments [N] with the pose and quality of known `shapes`, without running the network.

        `shapes` is float32 [N, L, 3], normalized in `rois` [N, 4]. `scores` [N] and `log_heatmap_widths` [N, 3] are
        copied into the alignments.
        """
        if not len(rois):
            return np.empty(0, self.alignment_dtype)
        return (yield from submit_request(self._pose_operation, rois, scores, log_heatmap_widths, shapes))

    def _start_alignment_batch(self, frames: FrameBatch, rois: np.ndarray, is_flipped: np.ndarray) -> tuple[Array, ...]:
        """Crop `rois` [N, 4], flipped where `is_flipped` [N] is true, and return the outputs of `_run_inference`."""
        affines = compute_crop_to_image(self.crop_config.expand_rois(rois), self.crop_px)
        if is_flipped.any():
            affines[is_flipped] = flip_crop_matrices(affines[is_flipped], self.crop_px)
        return self._run_inference(crop_frames(self.backend.device, frames, affines, self.crop_px, self.crop_px))

    def _finish_alignment_batch(
        self, _frames: FrameBatch, rois: np.ndarray, _is_flipped: np.ndarray, *outputs: np.ndarray
    ) -> np.ndarray:
        """Return the alignments [N] for the arguments and `outputs` of `_start_alignment_batch`, on the host."""
        return self._convert_inference_outputs(self.crop_config.expand_rois(rois), *outputs)

    def _start_pose_batch(
        self, _rois: np.ndarray, _scores: np.ndarray, _log_heatmap_widths: np.ndarray, shapes: np.ndarray
    ) -> tuple[Array, ...]:
        """Copy `shapes` [N, L, 3] to the device, and return the outputs of `_estimate_poses`."""
        return self._estimate_poses(self.backend.device.to_device(shapes))

    def _finish_pose_batch(
        self,
        rois: np.ndarray,
        scores: np.ndarray,
        log_heatmap_widths: np.ndarray,
        _shapes: np.ndarray,
        *pose_outputs: np.ndarray,
    ) -> np.ndarray:
        """Return the alignments [N] for the arguments and outputs of `_start_pose_batch`, on the host."""
        return self._build_alignments(rois, scores, log_heatmap_widths, *pose_outputs)

    def _run_inference(self, crops: Array) -> tuple[Array, ...]:
        """Run the network, the cascade and the pose fit on `crops` [N, S, S, 3], with flip averaging if configured.

        Return the face scores [N], the peak heights [N, L] and the four outputs of `_estimate_poses`, on the device.
        """
        shapes, peak_heights, scores = self._predict_shapes(crops)
        if self.crop_config.mirrored:
            flipped_crops = self.backend.device.to_device(crops[:, :, ::-1])
            flipped_shapes, flipped_peak_heights, flipped_scores = self._predict_shapes(flipped_crops)
            flipped_shapes[..., 0] = 1 - flipped_shapes[..., 0]
            shapes = (shapes + flipped_shapes[:, self._flip_indices]) / 2
            scores = (scores + flipped_scores) / 2
            peak_heights = (peak_heights + flipped_peak_heights[:, self._flip_indices]) / 2
        return scores, peak_heights, *self._estimate_poses(shapes)

    def _predict_shapes(self, crops: Array) -> tuple[Array, Array, Array]:
        """Return the shapes [N, L, 3], highest peak heights [N, L] and face scores [N] of `crops` [N, S, S, 3]."""
        with self.backend.device.profile_step("network"):
            heatmaps, visibility, scores = self.backend.landmark_network(crops)
        shapes, peak_heights = self.cascade.predict_shapes(self.backend.device, crops, heatmaps, visibility)
        return shapes, peak_heights, scores

    def _estimate_poses(self, shapes: Array) -> tuple[Array, Array, Array, Array]:
        """Fit the 3D face model to the rigid landmarks of `shapes` [N, L, 3], weighted by their visibility.

        Return the points [N, L, 2], their visibility clipped to [0, 1] as [N, L], the poses [N, 3, 4], and the
        projected model [N, L, 2], on the device.
        """
        device = self.backend.device
        points = device.to_device(shapes[..., :2])
        visibility = device.to_device(shapes[..., 2].clip(0, 1))
        with device.profile_step("pose"):
            pose_weights = device.to_device(self._rigid_mask * (visibility + OCCLUDED_POSE_WEIGHT))
            poses, rigid_points = fit_pose(device, points, pose_weights, self.cascade.face_mm)
        return points, visibility, poses, rigid_points

    def _convert_inference_outputs(
        self, crop_rois: np.ndarray, scores: np.ndarray, peak_heights: np.ndarray, *pose_outputs: np.ndarray
    ) -> np.ndarray:
        """Return the alignments [N] for the outputs of `_run_inference` on the crops of `crop_rois` [N, 4]."""
        log_heatmap_widths = self.landmark_weights.compute_log_heatmap_widths(peak_heights)
        return self._build_alignments(crop_rois, scores, log_heatmap_widths, *pose_outputs)

    def _build_alignments(
        self, crop_rois: np.ndarray, scores: np.ndarray, log_heatmap_widths: np.ndarray, *pose_outputs: np.ndarray
    ) -> np.ndarray:
        """Return complete alignment records [N], in the frames' pixels.

        `pose_outputs` are the outputs of `_estimate_poses` on the host, normalized in `crop_rois` [N, 4]. `scores` is
        [N], and `log_heatmap_widths` is [N, 3].
        """
        points, visibility, poses, rigid_points = pose_outputs
        alignments = np.empty(len(crop_rois), self.alignment_dtype)
        alignments["score"] = scores
        alignments["log_heatmap_width"] = log_heatmap_widths
        alignments["visibility"] = visibility
        crop_rois = np.ascontiguousarray(crop_rois, float)
        pose_correction = np.asarray(self.cascade.pose_correction, np.float32)
        fill_alignments(
            alignments, crop_rois, points, poses, points - rigid_points, pose_correction, self.landmark_weights
        )
        alignments["quality"] = predict_quality(alignments["quality_features"], self.cascade.quality_weights)
        return alignments
