"""The aligner crops a face again until its ROI converges."""

import copy

import cv2
import numpy as np
import pytest

from facetrail.core.roi_geometry import ROI_SIDE, ROI_X
from facetrail.engine.pipeline import Pipeline
from support.astronaut import PHOTO, align_image_rois
from support.default_model import DEFAULT_MODEL


@pytest.fixture(scope="module")
def aligner():
    return Pipeline(DEFAULT_MODEL, "cpu").aligner


@pytest.mark.parametrize("side_px", [80, 93])
def test_an_oversized_roi_converges_to_the_size_of_the_face(aligner, side_px):
    small_image = cv2.resize(PHOTO, None, fx=0.34, fy=0.34, interpolation=cv2.INTER_AREA)
    rois = [[74 + shift_px, 52 + shift_px, side_px, -0.16] for shift_px in range(-3, 4)]
    alignments = align_image_rois(aligner, small_image, rois)
    assert alignments["roi"][:, ROI_SIDE] == pytest.approx(np.full(len(alignments), 40), abs=4)


def test_an_alignment_that_never_converges_gets_a_score_of_zero(aligner):
    def align_once(frames, rois):
        """Return alignments of score 1, whose ROIs shrink in every pass if their x exceeds 50."""
        yield []
        alignments = np.ones(len(rois), aligner.alignment_dtype)
        alignments["roi"] = rois
        alignments["roi"][rois[:, ROI_X] > 50, ROI_SIDE] *= 0.6
        return alignments

    stub_aligner = copy.copy(aligner)
    stub_aligner.align_once = align_once
    assert align_image_rois(stub_aligner, PHOTO, [[50, 50, 100, 0], [60, 50, 100, 0]])["score"].tolist() == [1, 0]
