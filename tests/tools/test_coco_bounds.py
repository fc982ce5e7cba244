"""Exported COCO annotations lie inside their images."""

import json

import numpy as np

from facetrail import export, read_rows
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import run_facetrail


def test_face_at_the_image_edge_is_clipped(tmp_path):
    write_clip(tmp_path / "a.mp4", [np.ascontiguousarray(render_astronaut()[0][:, 126:])] * 3)
    run_facetrail("run", "a.mp4", "-o", "out", cwd=tmp_path)
    points_px = read_rows(tmp_path / "out/a.mp4.parquet").points_px[0]
    is_outside = points_px[:, 0] < 0
    assert is_outside.any()
    [path] = export(tmp_path / "out", "coco", tmp_path / "labels.json").paths
    annotation = json.loads(path.read_text())["annotations"][0]
    keypoints = np.reshape(annotation["keypoints"], (-1, 3))
    left_px, _, width, height = annotation["bbox"]
    np.testing.assert_allclose([left_px, width], [0, points_px[:, 0].max()], atol=0.01)
    np.testing.assert_allclose(annotation["area"], width * height, atol=0.1)
    np.testing.assert_array_equal(keypoints[is_outside], 0)
    np.testing.assert_allclose(keypoints[~is_outside, :2], points_px[~is_outside], atol=0.01)
    assert annotation["num_keypoints"] == (~is_outside).sum()
