"""Filtering rows, and merging ids."""

import numpy as np
import pandas as pd
import pytest

from facetrail import NO_FACE, FacetrailError, Selection, export, read_rows
from support.commands import run_facetrail
from support.synthetic_tables import make_face_track, save_synthetic_table


@pytest.fixture
def video_call_table(tmp_path):
    """Return the path of a table of a video call with two tiles, each of which has two consecutive ids."""
    left_center_px = 150, 240
    right_center_px = 480, 240
    tracks = [
        make_face_track(30, face_id=0, center_px=left_center_px),
        make_face_track(20, face_id=1, center_px=right_center_px),
        make_face_track(25, face_id=2, center_px=right_center_px, first_frame=25),
        make_face_track(15, face_id=3, center_px=left_center_px, first_frame=35),
    ]
    tracks[0].quality[:10] = 0.2
    return save_synthetic_table(tmp_path / "a.parquet", *tracks)


def count_exported_rows(table, **selection):
    """Export `table` with `selection`, assert that no frame is lost, and return the number of rows of each id."""
    [path] = export(table, "parquet", table.with_name("b.parquet"), Selection(**selection), overwrite=True).paths
    rows = read_rows(path)
    assert set(rows.frame) == set(range(50))
    return dict(zip(*np.unique(rows.face_id, return_counts=True), strict=True))


def test_faces_and_min_quality_filter_rows_and_every_frame_keeps_one(video_call_table):
    assert count_exported_rows(video_call_table, faces=[0, 3]) == {NO_FACE: 5, 0: 30, 3: 15}
    assert count_exported_rows(video_call_table, faces=[0], min_quality=0.5) == {NO_FACE: 30, 0: 20}
    with pytest.raises(FacetrailError, match="one of its ids: 0, 1, 2, 3"):
        count_exported_rows(video_call_table, faces=[4])


@pytest.mark.parametrize("target", ["csv", "openface", "measures", "tracks"])
def test_filters_apply_on_the_command_line(video_call_table, target):
    output_path = video_call_table.with_name("output.csv")
    run_facetrail(
        "export", video_call_table, "--to", target, "--face", 0, "--face", 3, "--min-quality", 0.5, "-o", output_path
    )
    rows = pd.read_csv(output_path)
    face_rows = rows[rows.success == 1] if target == "openface" else rows[rows.face_id.notna()]
    face_count = face_rows.frames.sum() if target == "tracks" else len(face_rows)
    assert set(face_rows.face_id) == {0, 3}
    assert face_count == 35


def test_by_place_gives_one_id_for_each_tile(video_call_table):
    assert count_exported_rows(video_call_table, by_place=True) == {0: 45, 1: 45}


def test_main_selects_at_most_one_face_per_frame(video_call_table):
    assert count_exported_rows(video_call_table, main=True) == {NO_FACE: 5, 0: 45}


def test_bystander_does_not_become_the_main_face(tmp_path):
    bystander_track = make_face_track(20, face_id=1, first_frame=30)
    table = save_synthetic_table(
        tmp_path / "a.parquet", make_face_track(30), bystander_track._replace(points_px=bystander_track.points_px / 3)
    )
    assert count_exported_rows(table, main=True) == {NO_FACE: 20, 0: 30}


@pytest.mark.parametrize(
    "content",
    [
        "face_id,person\n0,Zoë\n3,Zoë\n1,=Al\n2,=Al\n".encode(),
        "Person;Face ID;Video\r\n Zoë ;0;a.mp4\r\nZoë;3;a.mp4\r\n;;\r\n=Al;1,0;a.mp4\r\n=Al;2;a.mp4".encode(
            "utf-8-sig"
        ),
        'id\tname\n0\t"Zoë"\n3\tZoe\u0308\n\n1\t=Al\n2\t=al\xa0\n'.encode("utf-16"),
    ],
)
def test_people_file_is_read_in_any_encoding_and_dialect(video_call_table, content):
    people_path = video_call_table.with_name("people.csv")
    people_path.write_bytes(content)
    tracks = pd.read_csv(
        *export(video_call_table, "tracks", video_call_table.with_name("t.csv"), Selection(people=people_path)).paths
    )
    assert tracks[["face_id", "person", "frames", "gaps"]].to_numpy().tolist() == [
        [0, "Zoë", 45, 1],
        [1, "'=Al", 45, 1],
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("face_id,person\n0,A\n1,A", "gives A two faces in frame 0"),
        ("face_id,person\n0,A\n0,B", "line 3: id 0 is both A and B"),
        ("face_id,person\n9,A", "has no id 9"),
        ("face_id,person\n0,2", "has an id 2 already"),
        ("face_id,person\nx,A", "line 2: face_id is 'x'"),
        ("0,A\n3,A", "needs a header"),
    ],
)
def test_invalid_people_file_is_rejected_with_the_cause(video_call_table, text, expected_message):
    people_path = video_call_table.with_name("people.csv")
    people_path.write_text(text)
    with pytest.raises(FacetrailError, match=expected_message):
        count_exported_rows(video_call_table, people=people_path)
    assert not video_call_table.with_name("b.parquet").exists()
