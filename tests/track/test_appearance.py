"""The similarity of appearances, on photographs of real faces."""

import cv2
import numpy as np
import pytest
from skimage.data import lfw_subset

from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.model.bundle import find_model
from facetrail.track.association import MATCH_SIMILARITY, REJECT_SIMILARITY
from facetrail.video.yuv import convert_rgb_to_yuv, make_frame_batch


def compute_appearances(pipeline, faces):
    """Align the grayscale `faces` [N, 25, 25], with values from 0 to 1, and return their appearances [N, D]."""
    upscaled_faces = (cv2.resize(face, (100, 100), interpolation=cv2.INTER_CUBIC).clip(0, 1) for face in faces)
    rgb_images = (np.dstack([np.uint8(255 * np.pad(face, 30, "edge"))] * 3) for face in upscaled_faces)
    frames = make_frame_batch(list(map(convert_rgb_to_yuv, rgb_images)))
    scheduler = Scheduler(pipeline.backend)
    alignments = scheduler.run_task(pipeline.aligner.align_faces(frames, np.tile([80.0, 85, 120, 0], (len(faces), 1))))
    return scheduler.run_task(
        pipeline.networks.appearance_extractor.extract_appearances(frames, alignments["points_px"])
    )


def test_different_people_are_dissimilar_and_a_face_under_other_lighting_is_similar():
    pipeline = Pipeline(find_model("default"), "cpu")
    faces = lfw_subset()[:100]
    appearances = compute_appearances(pipeline, faces)
    side_lit_appearances = compute_appearances(pipeline, faces * np.linspace(0.5, 1, 25))
    pair_similarities = (appearances @ appearances.T)[np.triu_indices(len(faces), 1)]
    assert np.median(pair_similarities) == pytest.approx(0, abs=0.1)
    assert np.mean(pair_similarities > REJECT_SIMILARITY) < 0.05
    assert pair_similarities.max() < MATCH_SIMILARITY
    assert np.vecdot(appearances, side_lit_appearances).min() > MATCH_SIMILARITY
