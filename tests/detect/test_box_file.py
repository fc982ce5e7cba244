"""Reading user-provided boxes from CSV and Parquet files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from facetrail import NO_FACE
from facetrail.core.errors import UsageError
from facetrail.detect.box_file import read_boxes

VALID_CSV = "frame,x,y,w,h,id\n3,10.5,20,30,40,7\n0,1,2,3,4,8\n"
EXPECTED_BOXES = [(0, 8, [1, 2, 3, 4]), (3, 7, [10.5, 20, 30, 40])]


def read_box_tuples(path, videos=("a.mp4",)):
    """Return a list of (frame, face id, box) for each of `videos`, from the box file `path`."""
    records_by_video, _ = read_boxes(path, videos)
    return [[(frame, face_id, box.tolist()) for frame, face_id, box in records] for records in records_by_video]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV.encode(),
        VALID_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_CSV.replace("\n", "\r").upper().encode(),
        VALID_CSV.replace(",", "\t").encode("utf-16"),
        VALID_CSV.replace("frame,x,y,w,h,id", "Frame,Box X,box-y,BoxW,BOX_H,Face Id").encode(),
        ("sep=;\n" + VALID_CSV.replace(",", ";").replace(".", ",")).encode(),
        ("\n" + VALID_CSV.replace(",", ", ") + ",,,,,\n\n").encode(),
        b',frame,x1,y1,x2,y2,track_id,note\n0,3.0,10.5,20,40.5,60,7.0,"a, b"\n1,0,1,2,4,6,8,\n2,5,,,,,,\n',
    ],
)
def test_csv_dialects_and_encodings_give_the_same_boxes(tmp_path, content):
    (tmp_path / "boxes.csv").write_bytes(content)
    assert read_box_tuples(tmp_path / "boxes.csv") == [EXPECTED_BOXES]


def test_a_facetrail_table_provides_boxes_for_its_own_videos(tmp_path):
    columns = {"video": ["a.mp4", "b.mp4", "a.mp4"], "frame": [3, 0, 0], "face_id": [7, None, 8], "x": [[1], None, [2]]}
    columns |= {"box_x": [10.5, None, 1], "box_y": [20, None, 2], "box_w": [30, None, 3], "box_h": [40, None, 4]}
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    assert read_box_tuples(tmp_path / "table.parquet", ["b.mp4", "a.mp4"]) == [[], EXPECTED_BOXES]
    with pytest.raises(UsageError, match=r"no row's video is c\.mp4"):
        read_box_tuples(tmp_path / "table.parquet", ["c.mp4"])


@pytest.mark.parametrize(
    ("original_text", "replacement", "expected_message"),
    [
        (",h,", ",tall,", "needs a header"),
        (",id", ",x", "two columns named x"),
        ("10.5", "ten", "line 2: x is 'ten'"),
        ("10.5", "10,5", "line 2 has 7 cells"),
        ("\n0,", "\n0.5,", "line 3: frame"),
        ("3,4,8", "0.3,0.4,8", "line 3: .*in pixels"),
        ("\n0,1,2,3,4,8", "\n3,1,2,3,4,7", "two boxes with the id 7"),
        (VALID_CSV, "frame;x;y;w;h\n0;10,5;2;3;4\n1;1.200;2;3;4", "line 3: with both 10,5 and 1.200"),
        (VALID_CSV, "PAR1 and no more", "Parquet"),
    ],
)
def test_an_invalid_file_is_reported_with_its_path_and_cause(tmp_path, original_text, replacement, expected_message):
    (tmp_path / "boxes.csv").write_text(VALID_CSV.replace(original_text, replacement))
    with pytest.raises(UsageError, match=f"boxes.csv: .*{expected_message}"):
        read_box_tuples(tmp_path / "boxes.csv")


def test_a_file_without_a_video_column_is_rejected_for_several_inputs(tmp_path):
    (tmp_path / "boxes.csv").write_text(VALID_CSV)
    with pytest.raises(UsageError, match="needs a video column"):
        read_box_tuples(tmp_path / "boxes.csv", ["a.mp4", "b.mp4"])


@pytest.mark.parametrize("missing_id", ["-1", "-1.0", ""])
def test_a_box_may_have_no_id(tmp_path, missing_id):
    (tmp_path / "boxes.csv").write_text(f"frame,id,x,y,w,h\n0,{missing_id},1,2,3,4\n0,{missing_id},5,6,7,8\n")
    assert [face_id for _, face_id, _ in read_box_tuples(tmp_path / "boxes.csv")[0]] == [NO_FACE] * 2


def test_an_inexact_name_is_matched_unless_it_is_ambiguous_and_unmatched_boxes_are_counted(tmp_path):
    rows = [("d/a.mp4", 0), (r".\D\A.MP4", 1), ("b.mp4", 0), ("B.mp4", 0), ("other.mp4", 0), ("other.mp4", 1)]
    lines = [f"{video},{frame},1,2,3,4\n" for video, frame in rows]
    (tmp_path / "boxes.csv").write_text("video,frame,x,y,w,h\n" + "".join(lines))
    boxes, warnings = read_boxes(tmp_path / "boxes.csv", ["d/a.mp4", "b.mp4", "none.mp4"])
    assert [records["frame"].tolist() for records in boxes] == [[0, 1], [0], []]
    assert warnings[0].endswith(r"the 1 boxes of .\D\A.MP4 are taken to be those of d/a.mp4")
    assert warnings[1].endswith("3 boxes are of 2 videos that are not inputs, such as B.mp4")
