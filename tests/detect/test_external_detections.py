"""How a run reports the user-provided boxes that produce no row."""

import numpy as np

from facetrail import NO_FACE, read_rows
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import run_facetrail

LEFT_FACE_BOX = "115,60,90,110"
RIGHT_FACE_BOX = "435,60,90,110"
OUTSIDE_BOX = "1500,800,90,90"
BACKGROUND_BOX = "270,10,45,45"


def test_a_run_counts_unused_boxes_and_fails_an_input_whose_boxes_are_all_unused(tmp_path):
    for video_stem in ("mixed", "unusable", "unlisted"):
        write_clip(tmp_path / f"{video_stem}.mp4", [np.hstack([render_astronaut()[0], render_astronaut()[0]])] * 4)
    rows = [f"0,0,{LEFT_FACE_BOX}", f"0,-1,{RIGHT_FACE_BOX}", f"1,-1,{RIGHT_FACE_BOX}"]
    rows += [f"2,0,{LEFT_FACE_BOX}", f"2,-1,{LEFT_FACE_BOX}", f"3,0,{BACKGROUND_BOX}"]
    rows += [f"{frame},7,{OUTSIDE_BOX}" for frame in range(3)]
    rows += [f"{frame},0,{LEFT_FACE_BOX}" for frame in (4, 9)]
    lines = [f"mixed.mp4,{row}" for row in rows] + [f"unusable.mp4,0,0,{OUTSIDE_BOX}"]
    (tmp_path / "boxes.csv").write_text("\n".join(["video,frame,id,x,y,w,h", *lines]))

    for _ in range(2):  # a resumed run repeats the warnings
        process = run_facetrail(
            "run", ".", "-o", "out", "--boxes", "boxes.csv", "--quiet", cwd=tmp_path, expected_status=1
        )
        assert sorted(process.stderr.decode().splitlines()) == [
            "mixed.mp4: 7 of its 11 boxes gave no row: 3 outside the image, 2 past the last frame, "
            "1 with no face in them, 1 on a face that another box has",
            "unlisted.mp4: --boxes has no box for it, so its table has no face",
            "unusable.mp4: no box is usable; 1 of its 1 boxes gave no row: 1 outside the image",
        ]
    assert read_rows(tmp_path / "out/mixed.mp4.parquet").face_id[:3].tolist() == [0, 8, 8]
    assert read_rows(tmp_path / "out/unlisted.mp4.parquet").face_id.tolist() == [NO_FACE] * 4

    process = run_facetrail("run", "mixed.mp4", "-o", "trimmed", "--boxes", "boxes.csv", "--end", 0.05, cwd=tmp_path)
    assert b"2 of its 11 boxes gave no row: 2 outside the image\n" in process.stderr
