"""The detector's true and false positives in the training scenes, on which the face score is trained."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from facetrail.core.roi_geometry import compute_roi_distances, convert_boxes_to_rois
from facetrail.detect.detector import Detector, build_pyramid
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import Backend
from facetrail_train.dataset import TrainingDataset
from facetrail_train.progress import show_progress

MIN_DETECTOR_SCORE = 0.25  # Detections below this are not candidates.
MIN_FACE_PX = 28  # The smallest face that is searched for.
MAX_CANDIDATES_PER_SCENE = 40  # Limits the weight of a crowded scene.
MAX_POSITIVE_DISTANCE = 0.2  # A candidate is positive within this distance of a face, normalized by ROI side.
MIN_NEGATIVE_DISTANCE = 0.35  # A candidate is negative beyond this distance from every face.


class Candidates(NamedTuple):
    """N ROIs in the training scenes, which may or may not contain a face."""

    scene_indices: np.ndarray  # [N]
    rois: np.ndarray  # [N, 4]

    def select_candidates(self, indices: np.ndarray) -> Candidates:
        """Return a copy of the candidates `indices`."""
        return Candidates(self.scene_indices[indices], self.rois[indices])

    def compute_face_targets(self, dataset: TrainingDataset) -> np.ndarray:
        """Return [N]: 1 for a candidate on a labeled face, 0 for one far from every face, and otherwise NaN."""
        distances = np.array(
            [
                compute_roi_distances(convert_boxes_to_rois(dataset.scenes[scene_index].boxes_px), roi).min(
                    initial=np.inf
                )
                for scene_index, roi in zip(self.scene_indices, self.rois, strict=True)
            ]
        )
        return np.select([distances < MAX_POSITIVE_DISTANCE, distances > MIN_NEGATIVE_DISTANCE], [1.0, 0.0], np.nan)


def find_candidates(dataset: TrainingDataset, backend: Backend, rng: Generator) -> Candidates:
    """Return the detections of `backend` in the training scenes, followed by random background ROIs."""
    scheduler = Scheduler(backend)
    detector = Detector(backend)
    batches = []
    for scene_index in show_progress("candidates", np.flatnonzero(~dataset.is_validation_scene).tolist()):
        detector_inputs = build_pyramid(scene_index, dataset.scenes[scene_index].rgb.shape[1::-1], MIN_FACE_PX)
        task = detector.detect_faces(dataset.images.frames, detector_inputs, MIN_FACE_PX, MIN_DETECTOR_SCORE)
        rois = scheduler.run_task(task).rois[:MAX_CANDIDATES_PER_SCENE]
        batches.append((np.full(len(rois), scene_index), rois))
    # Background ROIs simulate a track whose face is no longer in its ROI.
    detection_count = sum(len(scene_indices) for scene_indices, _ in batches)
    batches.append(dataset.sample_background_rois(16 + detection_count // 5, rng))
    return Candidates(*map(np.concatenate, zip(*batches, strict=True)))
