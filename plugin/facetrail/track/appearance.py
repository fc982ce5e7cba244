"""Extracts a face's appearance: a small, aligned, illumination-normalized template, minus that of the mean face.

An appearance is a float32 unit vector [D]. It shows that a tracked face has changed, and does not identify a person.
"""

import numpy as np

from facetrail.align.aligner import Aligner, compute_affine_camera_solver
from facetrail.core.requests import BatchOperation, Task, submit_request
from facetrail.core.roi_geometry import ROI_CENTER, ROI_SIDE
from facetrail.model.bundle import load_default_cascade_array
from facetrail_kernels.compilation import jit_internal
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import Array
from facetrail_kernels.frames import FrameBatch

TEMPLATE_SIZE_PX = 20  # the side of the template, so that D is its square
TEMPLATE_SIDE_EYE_SPANS = 1.7  # the side of the template on the face, in distances between the outer eye corners
TEMPLATE_OFFSET_EYE_SPANS = 0.22  # the distance of its center below the eyes, in the same unit
ILLUMINATION_SIGMA_PX = 2.1  # the band-pass filter removes coarser structure as illumination
NOISE_SIGMA_PX = 0.6  # the band-pass filter removes finer structure as noise
BATCH_SIZE = 4096  # the maximum number of appearances that are extracted in one batch
MIN_RELIABLE_QUALITY = 0.5  # the minimum alignment quality for a reliable appearance
MIN_RELIABLE_MARGIN_NORMALIZED = 0.3  # the minimum distance of the ROI's center from the frame's edge, in ROI sides
MIN_RELIABLE_VISIBILITY = 0.5  # the minimum mean visibility of the rigid landmarks; glasses or a beard leave more


@jit_internal
def compute_appearance_similarity(first_appearance: np.ndarray, second_appearance: np.ndarray) -> float:
    """Return the dot product of two appearances [D], which is their cosine similarity. For compiled callers only."""
    dot_product = np.float32(0)
    for i in range(len(first_appearance)):
        dot_product += first_appearance[i] * second_appearance[i]
    return np.float64(dot_product)


def _normalize_rows(vectors: Array) -> Array:
    """Return `vectors` [N, D] scaled to unit length. A zero vector stays zero."""
    return vectors / ((vectors * vectors).sum(1, keepdims=True) + 1e-6) ** 0.5


def _make_blur_matrix(sigma_px: float) -> np.ndarray:
    """Return the matrix [S, S] that applies a Gaussian blur along one axis of a template [S, S]."""
    positions_px = np.arange(TEMPLATE_SIZE_PX)
    weights = np.exp(-0.5 * ((positions_px - positions_px[:, None]) / sigma_px) ** 2)
    return weights / weights.sum(1, keepdims=True)


def _make_radial_mask() -> np.ndarray:
    """Return weights [S, S] that are 1 in the middle of a template and fall to 0 toward its corners."""
    coordinates = np.linspace(-1, 1, TEMPLATE_SIZE_PX)
    radius = np.hypot(*np.meshgrid(coordinates, coordinates))
    return ((1.2 - radius) / 0.4).clip(0, 1)


def _compute_template_projection(aligner: Aligner) -> np.ndarray:
    """Return P [L, 3] such that a face's landmarks [2, L] times P is the affine matrix from template to image."""
    face_mm = aligner.backend.device.to_host(aligner.cascade.face_mm)
    eye_corners_mm = face_mm[aligner.scheme.outer_eye_corners]
    eye_span_mm = np.linalg.norm(eye_corners_mm[0] - eye_corners_mm[1])
    pixel_size_mm = TEMPLATE_SIDE_EYE_SPANS * eye_span_mm / TEMPLATE_SIZE_PX
    center_mm = eye_corners_mm.mean(0)[:2] + np.array([0, TEMPLATE_OFFSET_EYE_SPANS * eye_span_mm])
    left_mm, top_mm = center_mm - pixel_size_mm * (TEMPLATE_SIZE_PX - 1) / 2
    depth_mm = np.median(face_mm[aligner.scheme.rigid_indices, 2])
    template_to_face = [[pixel_size_mm, 0, left_mm], [0, pixel_size_mm, top_mm], [0, 0, depth_mm], [0, 0, 1]]
    return compute_affine_camera_solver(face_mm) @ template_to_face


class AppearanceExtractor:
    """Extracts appearances on the device of `aligner`.

    `mean_appearance` is the mean face's, float32 [D] on that device, or None for that of the default model.
    """

    def __init__(self, aligner: Aligner, mean_appearance: Array | None) -> None:
        self._device = aligner.backend.device
        self._rigid_weights = aligner.landmark_weights.rigid
        self._template_projection = _compute_template_projection(aligner)
        self._coarse_blur = self._device.to_device(_make_blur_matrix(ILLUMINATION_SIGMA_PX), np.float32)
        self._fine_blur = self._device.to_device(_make_blur_matrix(NOISE_SIGMA_PX), np.float32)
        self._radial_mask = self._device.to_device(_make_radial_mask(), np.float32)
        if mean_appearance is None:  # "mean_look" is the stored name of the mean appearance
            mean_appearance = self._device.to_device(load_default_cascade_array("mean_look"), np.float32)
        self._mean_appearance = mean_appearance
        self._operation = BatchOperation("appearances", BATCH_SIZE, self._start_batch)

    def _start_batch(self, frames: FrameBatch, template_to_image: np.ndarray) -> list[Array]:
        """Start computing the appearances [N, D] of `frames` [N], cropped by the affine matrices [N, 2, 3]."""
        device = self._device
        with device.profile_step("crop"):
            crops = crop_frames(device, frames, template_to_image, TEMPLATE_SIZE_PX, TEMPLATE_SIZE_PX, luma_only=True)
            luma_crops = crops[..., 0].astype(np.float32)
            band_passed = (
                self._fine_blur @ luma_crops @ self._fine_blur.T - self._coarse_blur @ luma_crops @ self._coarse_blur.T
            )
            # Without local contrast normalization, the eyes and nostrils that every face has would dominate.
            local_energy = self._coarse_blur @ (band_passed * band_passed) @ self._coarse_blur.T
            band_passed *= self._radial_mask / device.xp.sqrt(
                local_energy + 0.2 * local_energy.mean((1, 2), keepdims=True) + 1e-3
            )
            return [_normalize_rows(_normalize_rows(band_passed.reshape(len(luma_crops), -1)) - self._mean_appearance)]

    def extract_appearances(self, frames: FrameBatch, points_px: np.ndarray) -> Task[np.ndarray]:
        """Return the appearances [N, D] of the faces with the landmarks `points_px` [N, L, 2] in `frames` [N].

        The dot product of two appearances is their similarity, which is about 0 for different people.
        """
        if not len(points_px):
            return np.zeros((0, TEMPLATE_SIZE_PX**2), np.float32)
        return (yield from submit_request(self._operation, frames, points_px.mT @ self._template_projection))

    def are_reliable(self, alignments: np.ndarray, frame_size_px: np.ndarray) -> np.ndarray:
        """Return a mask [...] of the `alignments` [...] that give a reliable appearance.

        Such a face is well aligned, mostly visible, and not at the edge of the frame, whose width and height are
        `frame_size_px` [2].
        """
        center_px = alignments["roi"][..., ROI_CENTER]
        margin_px = np.minimum(center_px, frame_size_px - center_px).min(-1)
        is_inside = margin_px > MIN_RELIABLE_MARGIN_NORMALIZED * alignments["roi"][..., ROI_SIDE]
        is_low_quality = alignments["quality"] < MIN_RELIABLE_QUALITY  # False for NaN, from a model without quality
        is_visible = alignments["visibility"] @ self._rigid_weights > MIN_RELIABLE_VISIBILITY
        return is_inside & ~is_low_quality & is_visible
