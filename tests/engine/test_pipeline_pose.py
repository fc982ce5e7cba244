"""The head translation and rotation that the pipeline reports, against known camera geometry."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from facetrail.core.options import PoseFrom
from facetrail.core.types import BOX_DTYPE, NO_FACE
from facetrail.engine.pipeline import Pipeline
from support.astronaut import PUPILS_PX, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL
from support.synthetic_scenes import clip_images_to_uint8, load_background, render_scene


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def test_depth_is_consistent_with_the_interpupillary_distance(pipeline):
    focal_px = 250
    interpupillary_px = np.linalg.norm(PUPILS_PX[1] - PUPILS_PX[0])
    x_mm, _, z_mm = compute_pipeline_rows(pipeline, [render_astronaut((220, 120))[0]]).place_mm[0]
    assert z_mm == pytest.approx(focal_px * 63 / interpupillary_px, rel=0.12)
    assert x_mm / z_mm == pytest.approx(60 / focal_px, abs=0.02)


def test_depth_scales_with_the_focal_length(pipeline):
    image = render_astronaut((260, 120))[0]
    default_rows = compute_pipeline_rows(pipeline, [image])
    doubled_focal_rows = compute_pipeline_rows(pipeline, [image], focal_px=500, pose_from=PoseFrom.AXIS)
    assert doubled_focal_rows.place_mm[0] == pytest.approx(default_rows.place_mm[0] * [1, 1, 2])


@pytest.mark.parametrize("scale", [0.8, 1.6])
def test_rotating_the_camera_rotates_the_axis_relative_pose_by_the_same_angle(pipeline, scale):
    intrinsics = np.array([[500, 0, 399.5], [0, 500, 299.5], [0, 0, 1]])
    frontal_image = render_astronaut((399.5, 299.5), scale, image_size_px=(800, 600))[0]
    camera_rotations = Rotation.from_euler("XY", [[0, -22], [0, 22], [-16, 0], [16, 0]], degrees=True)
    images = [
        cv2.warpPerspective(frontal_image, intrinsics @ rotation @ np.linalg.inv(intrinsics), (800, 600))
        for rotation in camera_rotations.as_matrix()
    ]
    rows = compute_pipeline_rows(pipeline, images, track=False, max_faces=1, focal_px=500, pose_from=PoseFrom.AXIS)
    poses = Rotation.from_euler("XYZ", rows.angles_deg, degrees=True)
    pan_deg, tilt_deg = (poses[1::2] * poses[::2].inv()).as_rotvec(degrees=True)
    assert (pan_deg[1], tilt_deg[0]) == pytest.approx((44, 32), abs=1)


@pytest.mark.parametrize("track", [True, False])
@pytest.mark.parametrize("roll_deg", [90, -90, 135, 180, -110])
def test_a_face_is_aligned_at_any_roll(pipeline, roll_deg, track):
    images = clip_images_to_uint8(
        render_scene(load_background(0), (0, 240 + frame_index, 135, 100, roll_deg)) for frame_index in range(4)
    )
    rows = compute_pipeline_rows(pipeline, images, track=track)
    assert rows.face_id.tolist() == [0] * 4
    assert np.abs((rows.angles_deg[:, 2] - roll_deg - 3 + 180) % 360 - 180).max() < 8


@pytest.mark.parametrize(
    "options", [{}, {"track": False}, {"boxes": np.array([(0, NO_FACE, [180, 60, 120, 160])], BOX_DTYPE)}]
)
@pytest.mark.parametrize("person_id", [6, 7, 14])
def test_an_inverted_face_that_is_detected_as_upright_is_aligned_inverted(pipeline, person_id, options):
    rows = compute_pipeline_rows(
        pipeline, clip_images_to_uint8([render_scene(load_background(0), (person_id, 240, 135, 130, 180))]), **options
    )
    assert np.abs(rows.angles_deg[:, 2]) == pytest.approx([177], abs=8)
