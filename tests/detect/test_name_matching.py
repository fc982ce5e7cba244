"""--boxes and --people match equivalent spellings of a video's name, and never match another video's rows."""

import pandas as pd
import pytest

from facetrail import Selection, export
from facetrail.detect.box_file import read_boxes
from facetrail.tables.readers import TableReader
from support.synthetic_tables import make_face_track, save_synthetic_table

COMPOSED = "caf\u00e9.mp4"
DECOMPOSED = "cafe\u0301.mp4"


@pytest.mark.parametrize(
    ("listed_names", "videos", "expected_frames"),
    [
        ([COMPOSED], [DECOMPOSED], [[0]]),
        ([DECOMPOSED], [COMPOSED], [[0]]),
        ([COMPOSED], [COMPOSED, DECOMPOSED], [[0], []]),
        ([COMPOSED, DECOMPOSED], [DECOMPOSED, COMPOSED], [[1], [0]]),
        ([f"'-{COMPOSED}"], [f"-{DECOMPOSED}"], [[0]]),
        (["'-a.mp4"], ["'-a.mp4"], [[0]]),
        (["-a.mp4", "'-a.mp4"], ["-a.mp4", "'-a.mp4"], [[0], [1]]),
        (["'-a.mp4", "''-a.mp4"], ["-a.mp4", "'-a.mp4"], [[0], [1]]),
    ],
)
def test_boxes_are_matched_to_their_own_video(tmp_path, listed_names, videos, expected_frames):
    lines = [f"{video_name},{frame},1,2,3,4" for frame, video_name in enumerate(listed_names)]
    (tmp_path / "boxes.csv").write_text("\n".join(["video,frame,x,y,w,h", *lines]))
    boxes, warnings = read_boxes(tmp_path / "boxes.csv", videos)
    assert [records["frame"].tolist() for records in boxes] == expected_frames
    assert warnings == []


@pytest.mark.parametrize("video", ["-a.mp4", "'-a.mp4", "=a.mp4", "'a.mp4", DECOMPOSED])
def test_an_exported_csv_preserves_the_video_name_and_is_a_valid_box_file(tmp_path, video):
    [path] = export(
        save_synthetic_table(tmp_path / "table.parquet", make_face_track(3), video=video), "csv", tmp_path
    ).paths
    assert TableReader(path).video == video
    assert len(read_boxes(path, [video])[0][0]) == 3


@pytest.mark.parametrize("videos", [[DECOMPOSED], [DECOMPOSED, COMPOSED]])
def test_people_are_matched_to_their_own_video_and_names_are_written_unchanged(tmp_path, videos):
    (tmp_path / "out").mkdir()
    for video in videos:
        save_synthetic_table(tmp_path / f"out/{video}.parquet", make_face_track(3), video=video)
    (tmp_path / "people.csv").write_text(f"video,face_id,person\n{COMPOSED},0,Zoe\u0308")
    export_result = export(
        tmp_path / "out", "tracks", tmp_path / "tracks.csv", Selection(people=tmp_path / "people.csv")
    )
    tracks = pd.read_csv(*export_result.paths).dropna(subset="person")
    assert export_result.is_complete
    assert tracks[["video", "person"]].to_numpy().tolist() == [[videos[-1], "Zoe\u0308"]]


@pytest.mark.parametrize("invisible_char", ["\0", "\u200b"])
def test_an_invisible_character_does_not_create_another_person(tmp_path, invisible_char):
    table = save_synthetic_table(
        tmp_path / "table.parquet", make_face_track(3), make_face_track(3, face_id=1, first_frame=5)
    )
    (tmp_path / "people.csv").write_text(f"face_id,person\n0,Ada\n1,Ada{invisible_char}")
    export_result = export(table, "tracks", tmp_path / "tracks.csv", Selection(people=tmp_path / "people.csv"))
    assert pd.read_csv(*export_result.paths)[["person", "frames"]].to_numpy().tolist() == [["Ada", 6]]
