"""Computes the mean appearance of all faces. Tracking subtracts it, so that different people are uncorrelated."""

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.engine.scheduler import Scheduler
from facetrail.track.appearance import TEMPLATE_SIZE_PX, AppearanceExtractor
from facetrail_train.dataset import TrainingDataset

MAX_FACE_COUNT = 4000  # The number of faces that are sampled.
MIN_FACE_COUNT = 200  # The mean of fewer faces would contain their individual features.
MIN_FRONTAL_COSINE = 0.9  # The minimum cosine between a head's direction and the camera's axis.


def compute_mean_appearance(dataset: TrainingDataset, aligner: Aligner, rng: np.random.Generator) -> np.ndarray | None:
    """Return the mean appearance vector, float32 [D], of a sample of near-frontal training faces.

    Returns None if the sample has fewer than `MIN_FACE_COUNT`. The model then uses the default model's vector.
    """
    face_indices = np.unique(dataset.sample_face_indices(MAX_FACE_COUNT, rng))
    face_indices = face_indices[dataset.faces.rotations[face_indices, 2, 2] > MIN_FRONTAL_COSINE]
    if len(face_indices) < MIN_FACE_COUNT:
        return None
    extractor = AppearanceExtractor(aligner, np.zeros(TEMPLATE_SIZE_PX**2, np.float32))
    task = extractor.extract_appearances(dataset.get_frames(face_indices), dataset.faces.points_px[face_indices])
    return Scheduler(aligner.backend).run_task(task).mean(0)
