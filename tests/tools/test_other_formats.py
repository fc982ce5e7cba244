"""Exchanging tables with other programs: NPZ, flat CSV, OpenFace's files, and training labels."""

import shutil

import numpy as np
import pandas as pd
import pytest

from facetrail import NO_FACE, InputError, Selection, UsageError, export, read_rows
from facetrail.core.schemes import load_scheme
from support.commands import DEMO_VIDEO, run_facetrail
from support.synthetic_tables import MEAN_FACE_MM, make_face_track, save_synthetic_table
from support.table_files import assert_same_rows


def test_npz_has_only_face_rows_and_csv_has_a_column_for_each_number(tmp_path):
    rows = make_face_track(3)
    is_blank = np.array([False, True, False])
    table = save_synthetic_table(
        tmp_path / "t.parquet", rows._replace(face_id=np.where(is_blank, NO_FACE, 0).astype(np.int32))
    )
    with np.load(*export(table, "npz", tmp_path).paths) as arrays:
        for field_name, expected in rows.take(~is_blank)._asdict().items():
            np.testing.assert_array_equal(arrays[field_name], expected)
    flat_table = pd.read_csv(*export(table, "csv", tmp_path).paths)
    np.testing.assert_allclose(flat_table[["x_0", "y_67"]].iloc[2], rows.points_px[2, [0, 67], [0, 1]], atol=1e-3)
    assert flat_table.visibility_5.isna().tolist() == is_blank.tolist()


@pytest.mark.parametrize("table_format", ["npz", "csv"])
def test_run_writes_npz_and_csv_and_resumes(finished_run_directory, tmp_path, table_format):
    for expected_message in (b"1 done", b"1 skipped"):
        assert expected_message in run_facetrail("run", DEMO_VIDEO, "-o", tmp_path, "--format", table_format).stderr
    assert_same_rows(
        read_rows(tmp_path / f"astronaut.mp4.{table_format}"),
        read_rows(finished_run_directory / "out/clip.mp4.parquet"),
    )


def test_openface_export_has_3d_points_and_angles_from_axis_or_lens(tmp_path):
    rows = make_face_track(1, center_px=(500, 240), jitter_px=0)
    table = save_synthetic_table(tmp_path / "t.parquet", rows)
    [axis_path] = export(table, "openface", tmp_path / "axis.csv", Selection(pose_from="axis")).paths
    [lens_path] = export(table, "openface", tmp_path / "lens.csv", Selection(pose_from="lens")).paths
    [row] = pd.read_csv(axis_path).to_dict("records")
    assert np.degrees(row["pose_Ry"]) == pytest.approx(18.1, abs=0.1)
    assert pd.read_csv(lens_path).pose_Ry[0] == pytest.approx(0, abs=0.002)
    x, y, z = (np.array([row[f"{axis}_{landmark_index}"] for landmark_index in range(68)]) for axis in "XYZ")
    np.testing.assert_allclose(np.column_stack([x / z, y / z]) * 500 + [319.5, 239.5], rows.points_px[0], atol=0.01)
    assert z.mean() == pytest.approx(500 + MEAN_FACE_MM[:, 2].mean(), abs=5)
    assert z.argmin() == 30  # the tip of the nose
    for path in (axis_path, lens_path):
        np.testing.assert_allclose(read_rows(path).angles_deg, 0, atol=0.01)


def test_native_openface_file_with_spaces_extra_columns_and_no_id_is_read(tmp_path):
    column_names = ["frame", "timestamp", "confidence", "success", "gaze_0_x", "eye_lmk_x_0"]
    column_names += [f"pose_{prefix}{axis}" for prefix in "TR" for axis in "xyz"]
    column_names += [*(f"{axis}_{landmark_index}" for axis in "xy" for landmark_index in range(68)), "AU01_r"]
    lines = [
        column_names,
        [1, 0, 0.98, 1, 9, 9, 0, 0, 500, 0, 0.5, 0, *range(136), 9],
        [2, 0.04, *[0] * (len(column_names) - 2)],
    ]
    path = tmp_path / "a.csv"
    path.write_text("".join(", ".join(map(str, line)) + "\r\n" for line in lines))
    rows = read_rows(path)
    assert rows.frame.tolist() == [0, 1]
    assert rows.face_id.tolist() == [0, NO_FACE]
    assert rows.points_px[0, 1].tolist() == [1, 69]
    assert pd.read_csv(*export(path, "measures", tmp_path / "m.csv").paths).turn_deg.round().tolist() == [29]
    path.write_text(path.read_text().replace("pose_Rz", "roll"))
    with pytest.raises(InputError, match="no column pose_Rz"):
        read_rows(path)


@pytest.mark.parametrize("target", ["pts", "coco"])
def test_labels_are_read_back_for_training(finished_run_directory, tmp_path, monkeypatch, target):
    from facetrail_train.data.labels import read_faces, read_rgb

    table = shutil.copy(finished_run_directory / "out/more/%5Ftwo.mp4.parquet", tmp_path / "two.parquet")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="give --videos"):
        export(table, target, "labels/")
    [path] = export(table, target, "labels/", Selection(faces=[1]), videos=finished_run_directory / "videos").paths
    faces = read_faces(path, load_scheme("ibug68"))
    rows = read_rows(table)
    np.testing.assert_allclose(faces.points_px[:, :68], rows.points_px[rows.face_id == 1], atol=0.01)
    assert len(set(faces.paths)) == 30
    assert read_rgb(faces.paths[0]).shape == (240, 640, 3)
