"""The Python API takes every real number type and boxes in any order, and refuses what it would misread."""

from decimal import Decimal
from fractions import Fraction

import av
import numpy as np
import pytest

from facetrail import Options, Rows, Selection, Tracer, UsageError, export, read_rows
from facetrail.core.types import BOX_DTYPE
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.synthetic_tables import make_face_track, save_synthetic_table

FACE_BOX_PX = (115, 60, 90, 110)


@pytest.fixture(scope="module")
def tracer():
    return Tracer(device="cpu")


@pytest.mark.parametrize(
    "number_type", [Fraction, Decimal, np.float32, np.int64, lambda value: av.AVRational(value, 1)]
)
def test_every_real_type_is_a_number(tracer, tmp_path, number_type):
    options = Options(every=number_type(2), min_face_px=number_type(40))
    rows = tracer.frames([render_astronaut()[0]] * 3, options, fps=number_type(25))
    assert (rows.time_s.tolist(), rows.face_id.tolist()) == ([0, 0.08], [0, 0])
    selection = Selection(faces=[number_type(0)], min_quality=number_type(1))
    [path] = export(
        save_synthetic_table(tmp_path / "table.parquet", make_face_track(2)), "json", tmp_path, selection
    ).paths
    assert read_rows(path).face_id.tolist() == [-1, -1]


@pytest.mark.parametrize("fps", [0, "25", True, Decimal("sNaN"), 10**400, np.inf])
def test_an_invalid_frame_rate_is_refused(tracer, fps):
    with pytest.raises(UsageError, match="fps"):
        tracer.frames([render_astronaut()[0]], fps=fps)


@pytest.mark.parametrize(
    "fields",
    [
        {"smooth": "false"},
        {"main": "no"},
        {"by_place": np.array([True, False])},
        {"faces": 3},
        {"faces": b"1"},
        {"faces": [0.5]},
        {"min_quality": 5},
        {"people": 1},
        {"pose_from": "LENS"},
    ],
)
def test_an_invalid_selection_is_refused(fields):
    with pytest.raises(UsageError):
        Selection(**fields)


@pytest.mark.parametrize("arguments", [{"overwrite": "false"}, {"selection": {}}, {"aspect": 0.5}, {"videos": 1}])
def test_an_invalid_export_argument_is_refused(tmp_path, arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        export(save_synthetic_table(tmp_path / "table.parquet", make_face_track(2)), "sendcmd", tmp_path, **arguments)


def test_boxes_may_be_in_any_order_and_have_any_field_order(tracer, tmp_path):
    video_path = write_clip(tmp_path / "a.mp4", [render_astronaut()[0]] * 6)
    box_dtype = [("box_px", "f4", 4), ("face_id", "i8"), ("frame", "u2")]
    boxes = np.array([(FACE_BOX_PX, 7, frame_index) for frame_index in (5, 3, 1, 4, 2, 0)], box_dtype)
    assert Rows.join(map(read_rows, tracer.video(video_path, boxes=boxes))).face_id.tolist() == [7] * 6
    assert boxes["frame"][0] == 5


@pytest.mark.parametrize(
    ("boxes", "expected_message"),
    [
        (np.zeros((2, 6)), "give a structured array"),
        ([(0, 0, FACE_BOX_PX)], "give a structured array"),
        (np.array([(-1, 0, FACE_BOX_PX)], BOX_DTYPE), r"boxes\[0\]: frame is -1"),
        (np.array([(0, -2, FACE_BOX_PX)], BOX_DTYPE), "the id is -2"),
        (np.array([(0, 0, (np.nan, 0, 9, 9))], BOX_DTYPE), "not four numbers"),
        (np.array([(0, 0, (0.1, 0.1, 0.5, 0.5))], BOX_DTYPE), "boxes are in pixels"),
        (np.array([(0, 3, FACE_BOX_PX)] * 2, BOX_DTYPE), r"boxes\[1\]: frame 0 has two boxes with the id 3"),
    ],
)
def test_invalid_boxes_are_refused(tracer, boxes, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        tracer.video("a.mp4", boxes=boxes)
