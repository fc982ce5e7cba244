"""The samples that the trees are fitted on: the network's outputs for augmented crops, and their true shapes."""

from collections.abc import Iterator

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.align.cascade import compute_gray_levels
from facetrail_kernels.device import CPU
from facetrail_kernels.trees import Stage, apply_stage
from facetrail_kernels.trees.cpu import sample_pattern
from facetrail_train.dataset import TrainingDataset
from facetrail_train.progress import show_progress
from facetrail_train.settings import Augmentation

BATCH_SIZE = 32
MAX_INPUT_VALUES = {"heatmaps": 1.0, "gray": 6.0}  # Each kind of input is clipped to this before it is quantized.


class TreeSamples:
    """One augmented crop of each of the faces `face_indices` [N], as the cascade receives it.

    A shape [L, 3] is each landmark's x and y, normalized by the crop's side, and its visibility. Each of `input_kinds`,
    "heatmaps" or "gray", is stored as the uint8 of its square root, which is what the trees compare.
    """

    def __init__(
        self,
        dataset: TrainingDataset,
        aligner: Aligner,
        face_indices: np.ndarray,
        augmentation: Augmentation,
        input_kinds: set[str],
    ) -> None:
        sample_count = len(face_indices)
        point_count = len(dataset.scheme)
        self._landmark_count = dataset.scheme.landmark_count
        self._margin = aligner.crop_config.margin
        self._quantized_inputs: dict[str, np.ndarray] = {}
        self.heatmap_means = np.empty((sample_count, point_count, 2), np.float32)
        self.rigid_points = np.empty((sample_count, point_count, 2), np.float32)
        self.visibility = np.empty((sample_count, point_count), np.float32)
        self.poses = np.empty((sample_count, 3, 4), np.float32)
        self.true_shapes = np.empty((sample_count, point_count, 3), np.float32)
        self.weights = np.empty((sample_count, point_count, 3), np.float32)
        for batch_start in show_progress("heatmaps", range(0, sample_count, BATCH_SIZE)):
            batch_slice = slice(batch_start, batch_start + BATCH_SIZE)
            batch = dataset.sampler.sample_host_batch(face_indices[batch_slice], aligner.crop_config, augmentation)
            heatmaps, self.visibility[batch_slice], _ = aligner.backend.landmark_network(batch.crops)
            self.heatmap_means[batch_slice], self.rigid_points[batch_slice], self.poses[batch_slice], _ = (
                aligner.cascade.fit_rigid_model(CPU, heatmaps)
            )
            true_points = (batch.points_px + 0.5) / aligner.crop_px
            self.true_shapes[batch_slice] = np.dstack([true_points, np.nan_to_num(batch.visibility)])
            self.weights[batch_slice] = np.dstack([batch.weights, batch.weights, np.isfinite(batch.visibility)])
            for input_kind in input_kinds:
                input_values = heatmaps if input_kind == "heatmaps" else compute_gray_levels(CPU, batch.crops)
                if input_kind not in self._quantized_inputs:
                    self._quantized_inputs[input_kind] = np.empty((sample_count, *input_values.shape[1:]), np.uint8)
                self._quantized_inputs[input_kind][batch_slice] = (
                    255 * np.sqrt((input_values / MAX_INPUT_VALUES[input_kind]).clip(0, 1)) + 0.5
                )
        # Few datasets label pupils. For the others the target is the heatmap's mean, so any initial shape moves there.
        pupil_slice = slice(self._landmark_count, None)
        is_unlabeled = self.weights[:, pupil_slice, :1] < 1
        self.true_shapes[:, pupil_slice, :2] = np.where(
            is_unlabeled, self.heatmap_means[:, pupil_slice], self.true_shapes[:, pupil_slice, :2]
        )
        self.weights[:, pupil_slice, :2] = 1

    def _iter_inputs(self, input_kind: str) -> Iterator[np.ndarray]:
        """Yield each sample's dequantized heatmaps [L, M, M] or gray image [1, M, M]."""
        scale = np.float32(MAX_INPUT_VALUES[input_kind] ** 0.5 / 255)
        for quantized in self._quantized_inputs[input_kind]:
            yield np.square(quantized * scale)

    def extract_features(self, input_kind: str, shapes: np.ndarray, pattern: np.ndarray) -> np.ndarray:
        """Return the inputs of `input_kind`, sampled at the offsets `pattern` [P, 2] around each landmark.

        `shapes` [N, K, L, 3] has K shapes per sample. The result is float32 [L * P, N * K].
        """
        sample_count, initial_shape_count, point_count, _ = shapes.shape
        features = np.empty((sample_count, initial_shape_count, point_count * len(pattern)), np.float32)
        for i, input_values in enumerate(self._iter_inputs(input_kind)):
            for j in range(initial_shape_count):
                sample_pattern(input_values, shapes[i, j], pattern, features[i, j])
        return np.ascontiguousarray(features.reshape(sample_count * initial_shape_count, -1).T)

    def refine_shapes(self, input_kind: str, shapes: np.ndarray, stage: Stage) -> np.ndarray:
        """Return `shapes` [N, L, 3] after `stage`, which reads the inputs of `input_kind`."""
        pairs = zip(self._iter_inputs(input_kind), shapes, strict=True)
        return np.concatenate(
            [apply_stage(CPU, input_values[None], shape[None], stage) for input_values, shape in pairs]
        )

    def compute_error_percent(self, shapes: np.ndarray) -> float:
        """Return the mean error of `shapes` [N, L, 2 or 3] on the labeled landmarks, in percent of the face's size."""
        distances = np.linalg.norm(shapes[..., :2] - self.true_shapes[..., :2], axis=2)[:, : self._landmark_count]
        return float(100 * self._margin * distances[self.weights[:, : self._landmark_count, 0] == 1].mean())
