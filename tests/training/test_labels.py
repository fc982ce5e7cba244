"""Reading and validation of label files."""

import json

import cv2
import numpy as np
import pytest

from facetrail.core.errors import UsageError
from facetrail.core.schemes import load_scheme
from facetrail_train.data.labels import merge_on_common_points, read_faces, read_scenes
from support.astronaut import render_astronaut, write_pts

SCHEME = load_scheme("ibug68")
KEYPOINTS = np.column_stack([np.arange(68), np.arange(68) * 2, [2] * 68]).ravel().tolist()


def write_coco(directory, *annotation_overrides):
    """Write a COCO file with one image and a valid annotation updated by each override, and return its path."""
    cv2.imwrite(str(directory / "a.png"), render_astronaut()[0])
    annotations = [{"id": 7, "image_id": 1, "keypoints": KEYPOINTS} | override for override in annotation_overrides]
    path = directory / "a.json"
    path.write_text(json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}))
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a COCO file"),
        ("[]", "not a COCO file"),
        ('{"images": []}', "'annotations' is missing"),
        ('{"images": [{"id": 1, "file_name": "absent.png"}], "annotations": []}', "absent.png is missing"),
    ],
)
def test_invalid_label_file_error_names_the_file_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(UsageError, match=f"bad.json: .*{cause}"):
        read_faces(tmp_path / "bad.json", SCHEME)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ({"keypoints": KEYPOINTS[:-1]}, "203 keypoint numbers"),
        ({"keypoints": [float("nan"), *KEYPOINTS[1:]]}, "flat list of numbers"),
        ({"keypoints": [*KEYPOINTS[:-1], 0.9]}, "flag"),
        ({"keypoints": [0.2, 0.3, 2] * 34 + [0.7, 0.8, 2] * 34}, "4 px"),
        ({"keypoints": KEYPOINTS[:15]}, "no known scheme"),
        ({"self_occluded": [68]}, "self_occluded"),
        ({"pitch_yaw_roll_deg": [1]}, "three angles"),
        ({"image_id": 2}, "not listed"),
    ],
)
def test_invalid_annotation_error_names_the_file_and_cause(tmp_path, override, cause):
    with pytest.raises(UsageError, match=f"a.json: .*{cause}"):
        read_faces(write_coco(tmp_path, override), SCHEME)


def test_non_numeric_box_error_names_the_annotation(tmp_path):
    with pytest.raises(UsageError, match=r"a\.json: the bbox of annotation 7"):
        read_scenes(write_coco(tmp_path, {"bbox": ["1", 2, 3, 4]}))


def test_face_without_labeled_points_is_skipped_and_logged(tmp_path, capsys):
    assert len(read_faces(write_coco(tmp_path, {}, {"keypoints": [0] * 204}), SCHEME)) == 1
    assert "skipped 1" in capsys.readouterr().err


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_pts_are_one_based_and_another_scheme_supplies_its_common_points(tmp_path, newline, encoding):
    write_pts(tmp_path / "a.pts", np.arange(196).reshape(98, 2), newline, encoding)
    [points_px] = read_faces(tmp_path, SCHEME).points_px
    assert points_px[[8, 30, 45]].tolist() == [[32, 33], [108, 109], [144, 145]]
    assert np.isnan(points_px[0]).all()


def test_truncated_pts_error_names_the_file(tmp_path):
    (tmp_path / "a.pts").write_text("version: 1\nn_points: 68\n{\n1 2\n")
    with pytest.raises(UsageError, match=r"a\.pts: "):
        read_faces(tmp_path, SCHEME)


def test_datasets_of_different_schemes_are_merged_on_their_common_points(tmp_path):
    for point_count in (68, 29, 21):
        (tmp_path / str(point_count)).mkdir()
        write_pts(tmp_path / str(point_count) / "a.pts", np.arange(2 * point_count).reshape(-1, 2))
    labels = merge_on_common_points([read_faces(directory, SCHEME) for directory in tmp_path.iterdir()])
    expected_indices = [8, 17, 19, 21, 22, 24, 26, 30, 36, 39, 42, 45, 48, 54]
    for points_px in labels.points_px:
        assert np.flatnonzero(np.isfinite(points_px[:, 0])).tolist() == expected_indices


def test_pupils_come_from_the_pupils_key_or_from_a_scheme_that_has_them(tmp_path):
    scheme = SCHEME.copy_with_pupils()
    labels = read_faces(write_coco(tmp_path, {"pupils": [1, 2, 3, 4]}, {}), scheme)
    np.testing.assert_array_equal(labels.points_px[:, 68:], [[[1, 2], [3, 4]], np.full((2, 2), np.nan)])
    wflw_keypoints = np.column_stack([np.arange(98), np.arange(98) * 2, [2] * 98]).ravel().tolist()
    wflw_labels = read_faces(write_coco(tmp_path, {"keypoints": wflw_keypoints}), scheme)
    assert wflw_labels.points_px[0, 68:, 0].tolist() == [96, 97]
    assert (scheme.landmark_count, scheme.flip_indices[68:], scheme.rigid_indices) == (
        68,
        [69, 68],
        SCHEME.rigid_indices,
    )
    assert load_scheme("wflw98").copy_with_pupils() == load_scheme("wflw98")
