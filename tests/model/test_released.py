"""Compatibility with the first release's files in released/: a model of format 3, and tables of format 1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from facetrail import NO_FACE, __version__, read_rows
from facetrail.engine.pipeline import Pipeline
from facetrail.model.bundle import find_model
from facetrail.tables import Format
from support.astronaut import align_image_rois, compute_pipeline_rows, render_astronaut
from support.commands import run_facetrail
from support.table_files import assert_same_rows, read_raw_table

RELEASE_DIRECTORY = Path(__file__).parent / "released"


def test_the_released_model_reproduces_its_landmarks_and_tracks_a_face():
    pipeline = Pipeline(find_model(str(RELEASE_DIRECTORY / "model")), "cpu")
    image, _ = render_astronaut()
    [alignment] = align_image_rois(pipeline.aligner, image, [[163, 120, 125, 0.1]], single_pass=True)
    assert np.abs(alignment["points_px"] - np.loadtxt(RELEASE_DIRECTORY / "points.txt")).mean() < 0.05
    rows = compute_pipeline_rows(pipeline, [image] * 4)
    assert rows.face_id.tolist() == [0] * 4
    assert rows.points_px.shape == (4, 68, 2)
    assert np.isnan(rows.quality).all()
    assert np.isnan(rows.pupils_px).all()


@pytest.mark.parametrize("table_format", [Format.PARQUET, Format.JSON, Format.JSONL, Format.OPENFACE])
def test_a_released_table_is_read_and_exported_without_loss(tmp_path, table_format):
    table_path = RELEASE_DIRECTORY / f"out/clip.mp4{table_format.extension}"
    rows = read_rows(table_path)
    expected_table = json.loads((RELEASE_DIRECTORY / "out/clip.mp4.json").read_text())
    assert rows.face_id.tolist() == [0, 0, NO_FACE]
    assert rows.shot.tolist() == [-1] * 3
    assert np.isnan(rows.quality).all()
    assert np.isnan(rows.pupils_px).all()
    for i, expected_row in enumerate(expected_table["rows"][:2]):
        assert pytest.approx(np.array([expected_row["x"], expected_row["y"]]), abs=1e-3) == rows.points_px[i].T
        assert rows.score[i] == pytest.approx(expected_row["score"], abs=1e-3)
        assert rows.angles_deg[i, 1] == pytest.approx(expected_row["yaw_deg"], abs=1e-3)

    export_path = tmp_path / "export.parquet"
    run_facetrail("export", table_path, "--to", "parquet", "-o", export_path)
    assert_same_rows(read_rows(export_path), rows, tolerance=0)
    updated_metadata = {
        "format_version": 2,
        "facetrail_version": __version__,
        "source_facetrail_version": None,
        "keystone_mm": 0,
    }
    assert read_raw_table(export_path)[1] == expected_table["metadata"] | updated_metadata


def test_a_released_table_exports_the_same_openface_angles_as_its_release(tmp_path):
    run_facetrail(
        "export", RELEASE_DIRECTORY / "out/clip.mp4.parquet", "--to", "openface", "-o", tmp_path / "export.csv"
    )
    angles = pd.read_csv(tmp_path / "export.csv").filter(like="pose_R").to_numpy()
    expected_angles = pd.read_csv(RELEASE_DIRECTORY / "out/clip.mp4.csv").filter(like="pose_R").to_numpy()
    assert angles == pytest.approx(expected_angles, abs=2e-5)


def test_a_run_replaces_a_released_table_without_the_overwrite_flag(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY / "out", tmp_path / "out")
    assert b"1 done" in run_facetrail("run", RELEASE_DIRECTORY / "clip.mp4", "-o", tmp_path / "out").stderr
