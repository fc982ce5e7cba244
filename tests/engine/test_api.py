"""The Python API: `Tracer`, `Options` and `read_rows`."""

import json
import sys
import threading
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import facetrail
from facetrail import DamageWarning, InputError, Options, Tracer, UsageError, landmark_groups, read_rows
from facetrail.core.roi_geometry import transform_points
from support.astronaut import PUPILS_PX, render_astronaut
from support.commands import run_command
from support.table_files import assert_same_rows, read_raw_table

FRAMES = np.array([render_astronaut((150 + 3 * frame_index, 120))[0] for frame_index in range(5)])


@pytest.fixture(scope="module")
def tracer():
    return Tracer(device="cpu")


def test_importing_loads_nothing_and_changes_nothing(tmp_path):
    state_expression = "(dict(os.environ), threading.active_count(), list(warnings.filters), signal.getsignal(15))"
    script = (
        f"import os, signal, sys, threading, warnings; before = {state_expression}; "
        f"import facetrail; assert before == {state_expression}"
    )
    module_names = (
        run_command([sys.executable, "-c", f"{script}; print(*sys.modules)"], cwd=tmp_path).stdout.decode().split()
    )
    assert [module_name for module_name in module_names if module_name.startswith(("facetrail", "numpy"))] == [
        "facetrail"
    ]
    assert all(getattr(facetrail, module_name) is not None for module_name in facetrail.__all__)


def test_a_video_gives_the_batches_and_metadata_of_its_table(tracer, finished_run_directory, monkeypatch):
    monkeypatch.chdir(finished_run_directory)
    measurement = tracer.video("videos/clip.mp4")
    assert pa.Table.from_batches(measurement).to_pylist() == pq.read_table("out/clip.mp4.parquet").to_pylist()
    assert (
        json.loads(json.dumps(measurement.metadata))
        == read_raw_table(finished_run_directory / "out/clip.mp4.parquet")[1]
    )


def test_damage_warns_an_invalid_file_raises_and_an_early_exit_stops_the_threads(tracer, finished_run_directory):
    with pytest.warns(DamageWarning, match="cut.mp4: damaged"):
        assert sum(map(len, tracer.video(finished_run_directory / "videos/more/cut.mp4"))) == 20
    with pytest.raises(InputError, match="the file is empty"):
        list(tracer.video(finished_run_directory / "videos/more/empty.mp4"))
    measurement = Tracer(device="cpu", threads=4).video(finished_run_directory / "videos/clip.mp4")
    for _ in zip(range(1), measurement, strict=False):
        pass
    assert measurement.metadata["complete"] is False
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("facetrail")]


@pytest.mark.parametrize(
    "frames",
    [
        list(FRAMES),
        torch.from_numpy(FRAMES),
        torch.from_numpy(FRAMES).permute(0, 3, 1, 2),
        FRAMES[..., ::-1].copy()[..., ::-1],
    ],
    ids=["list", "tensor", "channels first", "view"],
)
def test_frames_of_any_array_type_give_the_same_arrays(tracer, frames):
    assert_same_rows(tracer.frames(frames), tracer.frames(FRAMES), tolerance=0)


def test_frames_on_a_gpu_give_the_same_arrays(tracer, gpu):
    assert_same_rows(tracer.frames(torch.from_numpy(FRAMES).cuda()), tracer.frames(FRAMES), tolerance=0)


def test_frames_are_a_clip_if_they_have_a_frame_rate_and_the_groups_name_their_points(tracer):
    rows = tracer.frames(FRAMES, Options(smooth=True, start_s=0.1), fps=10)
    assert (rows.points_px.shape, rows.time_s.tolist()) == ((4, 68, 2), [0.1, 0.2, 0.3, 0.4])
    eye_px = rows.points_px[0, landmark_groups()["right_eye"]].mean(0)
    assert eye_px == pytest.approx(transform_points(render_astronaut((153, 120))[1], PUPILS_PX)[0], abs=2.5)
    assert tracer.frames(FRAMES[:0]).points_px.shape == (0, 68, 2)


@pytest.mark.parametrize(
    ("frames", "expected_message"),
    [
        (FRAMES / 255, "float64"),
        (FRAMES[0], r"\[320, 3\]"),
        (FRAMES[..., 0], "give uint8"),
        ([FRAMES[0], FRAMES[0, 1:]], "one size"),
    ],
)
def test_frames_that_are_not_8_bit_rgb_of_one_size_are_refused(tracer, frames, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        tracer.frames(frames)


def test_a_faceless_table_has_the_same_shapes(finished_run_directory):
    path = finished_run_directory / "out/more/faceless.mkv.parquet"
    for rows in (read_rows(path), read_rows(pq.read_table(path))):
        assert rows.points_px.shape == (4, 68, 2)
        assert np.isnan(rows.points_px).all()


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        {"pose_from": "LENS"},
        {"pose_from": None},
        {"track": "false"},
        {"exact": None},
        {"every": 1.5},
        {"every": None},
        {"max_faces": True},
        {"max_faces": "2"},
        {"start_s": -1},
        {"start_s": "1:30"},
        {"end_s": float("nan")},
        {"focal_px": 0},
    ],
    ids=str,
)
def test_an_invalid_option_is_refused_by_its_name(invalid_arguments):
    [argument_name] = invalid_arguments
    with pytest.raises(UsageError, match=argument_name.removesuffix("_s").replace("_", "-")):
        Options(**invalid_arguments)


def test_numpy_scalars_and_text_in_options_are_converted_to_the_declared_types():
    options = Options(pose_from="axis", every=np.int64(2), track=np.False_, start_s=np.float32(0.5))
    assert options.pose_from is facetrail.PoseFrom.AXIS
    assert json.dumps(asdict(options)) == json.dumps(asdict(Options(False, start_s=0.5, every=2, pose_from="axis")))


def test_the_arguments_of_the_tracer_are_validated(tracer):
    for invalid_arguments in ({"threads": 0}, {"threads": 1.5}, {"nvdec": "no"}, {"device": None}):
        with pytest.raises(UsageError, match=next(iter(invalid_arguments))):
            Tracer(**invalid_arguments)
    with pytest.raises(UsageError, match="give a facetrail"):
        tracer.video("a.mp4", {"smooth": True})
    with pytest.raises(UsageError, match="fps"):
        tracer.frames(FRAMES, fps="25")


def test_a_gpu_decodes_only_with_nvdec(monkeypatch):
    shared_gpu_indices = []
    monkeypatch.setattr("facetrail.engine.tracer.choose_devices", lambda device: (["cuda:1"], None))
    monkeypatch.setattr("facetrail.engine.tracer.Pipeline", lambda *_: None)
    monkeypatch.setattr("facetrail.engine.tracer.configure_context_for_nvdec", shared_gpu_indices.append)
    assert (Tracer().nvdec_gpu_index, Tracer(nvdec=True).nvdec_gpu_index) == (None, 1)
    assert shared_gpu_indices == [1]


def test_reading_an_incomplete_table_warns(finished_run_directory):
    path = finished_run_directory / "out/more/cut.mp4.parquet"
    for table in (path, pq.read_table(path)):
        with pytest.warns(DamageWarning, match="cut.mp4 was damaged"):
            assert len(read_rows(table).frame) == 20
