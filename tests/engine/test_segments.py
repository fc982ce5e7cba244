"""A long video's table is stitched from segments, and is the same whichever process computes them and when."""

import shutil
import signal
import subprocess
import time
from itertools import pairwise
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from facetrail import NO_FACE, Options, Rows, Tracer, read_rows
from facetrail.engine import segments
from facetrail.engine.row_stream import SegmentWriter, read_row_batches, read_verified_summary
from facetrail.video.decode import VideoDecoder
from facetrail.video.reader import open_video
from facetrail.video.timeline import Timeline
from support.astronaut import render_astronaut
from support.clips import read_packet_spans, write_clip
from support.commands import FACETRAIL_COMMAND, run_facetrail, run_ffmpeg

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore::facetrail.DamageWarning")]
FRAME_RATE_HZ = 2
DURATION_S = 300
CUT_TIME_S = 150


@pytest.fixture(scope="module")
def tracer():
    return Tracer(device="cpu", threads=1)


def render_frame(time_s):
    """Return the RGB image [200, 400, 3] at `time_s`, from a video with a cut at CUT_TIME_S.

    One face is always visible. A larger one is periodically occluded, so that segments assign different ids.
    """
    larger_face_image = render_astronaut((100, 100), image_size_px=(200, 200))[0]
    if time_s % 40 < 5:
        larger_face_image[40:165, 45:155] = 120
    image = np.hstack(
        [larger_face_image, render_astronaut((100 + 20 * np.sin(time_s / 3), 100), 0.7, image_size_px=(200, 200))[0]]
    )
    return image if time_s < CUT_TIME_S else np.roll(image, 30, 0)[:, ::-1] // 2


def write_video(path, times_s):
    """Write a video with a rendered frame at each of `times_s`, and return its path."""
    times_ms = (1000 * times_s).round().astype(int).tolist()
    options = {"g": "23", "preset": "veryfast"}
    return write_clip(path, list(map(render_frame, times_s)), times_ms=times_ms, codec_options=options)


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Return the path of a video of DURATION_S seconds at FRAME_RATE_HZ."""
    return write_video(
        tmp_path_factory.mktemp("segments") / "a.mp4", np.arange(FRAME_RATE_HZ * DURATION_S) / FRAME_RATE_HZ
    )


def assert_matches_single_segment(tracer, path, monkeypatch, **options):
    """Assert that the stitched rows and metadata match those of a single segment, and return that metadata."""
    stitched_measurement = tracer.video(path, Options(**options))
    unsegmented_measurement = tracer.video(path, Options(**options))
    actual_rows = Rows.join(map(read_rows, stitched_measurement))
    monkeypatch.setattr(segments, "SEGMENT_S", 1e9)
    expected_rows = Rows.join(map(read_rows, unsegmented_measurement))
    for field_name in ("frame", "time_s", "shot", "face_id"):
        np.testing.assert_array_equal(getattr(actual_rows, field_name), getattr(expected_rows, field_name), field_name)
    assert np.abs(actual_rows.points_px - expected_rows.points_px)[actual_rows.face_id != NO_FACE].mean() < 0.1
    assert stitched_measurement.metadata == unsegmented_measurement.metadata
    return stitched_measurement.metadata


def plan_boundaries(duration_s, times_s=None, has_boxes=False, **options):
    """Return the boundaries for a video with frames at `times_s`, by default one a second."""
    times_s = np.arange(duration_s or 0) if times_s is None else times_s
    timeline = mock.Mock(Timeline)
    timeline.read_index.return_value = times_s[::250], True
    timeline.scan_packets.return_value = times_s
    planned_segments = segments.plan_segments(duration_s, Options(**options), has_boxes, timeline)
    assert all(
        previous_segment.end_s == next_segment.start_s for previous_segment, next_segment in pairwise(planned_segments)
    )
    return [segment.end_s for segment in planned_segments[:-1]]


def test_the_plan_depends_on_the_duration_and_has_no_short_segment():
    assert (plan_boundaries(134), plan_boundaries(136), plan_boundaries(400)) == ([], [90], [90, 180, 270])
    assert plan_boundaries(400, start_s=60, end_s=300) == [180]
    assert plan_boundaries(None) == plan_boundaries(400, every=2) == plan_boundaries(400, has_boxes=True) == []


def test_the_number_of_segments_depends_on_the_frames_and_not_on_the_timestamps():
    assert plan_boundaries(86405, np.r_[0:5, 86400:86405]) == []
    assert plan_boundaries(1e9, np.arange(15) / 25) == []
    assert plan_boundaries(86500, np.r_[0:80, 86400:86480]) == [86400]
    assert len(plan_boundaries(32000, np.arange(320) * 100)) == 9


@pytest.mark.parametrize(("filename", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_an_ordinary_video_is_planned_from_its_index_alone(tmp_path, filename, codec):
    path = tmp_path / filename
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=32x32:r=2:d=400", "-g", 20, "-c:v", codec, path)
    on_packet = mock.Mock()
    planned_segments = segments.plan_segments(400, Options(), False, Timeline(path, on_packet))
    assert [segment.end_s for segment in planned_segments[:-1]] == [90, 180, 270]
    on_packet.assert_not_called()


@pytest.mark.parametrize("options", [{}, {"smooth": True, "start_s": 61, "end_s": 280}, {"max_faces": 1}], ids=str)
def test_frames_shots_and_ids_continue_across_segment_boundaries(tracer, long_video, monkeypatch, options):
    assert assert_matches_single_segment(tracer, long_video, monkeypatch, **options)["complete"]


def test_a_gap_of_more_than_a_segment_loses_no_frame(tracer, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MIN_SEGMENT_FRAMES", 5)
    path = write_video(tmp_path / "a.mkv", np.r_[0:10, 200:210, 300:320].astype(float))
    assert assert_matches_single_segment(tracer, path, monkeypatch, track=False)["frames"] == 40


def test_damage_in_a_later_segment_is_reported(tracer, long_video, tmp_path, monkeypatch):
    path = shutil.copy(long_video, tmp_path / "a.mp4")
    with open(path, "r+b") as file:
        file.seek(read_packet_spans(long_video)[FRAME_RATE_HZ * 130][0])
        file.write(b"\xff" * 8)
    assert not assert_matches_single_segment(tracer, path, monkeypatch, start_s=30, end_s=140)["complete"]


@pytest.mark.parametrize("first_lost_index", [60, 170, 220])
def test_an_avi_with_a_zeroed_range_has_each_frame_once(tracer, tmp_path, monkeypatch, first_lost_index):
    path = tmp_path / "a.avi"
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=2:d=240", "-c:v", "mpeg4", "-bf", 2, path)
    spans = read_packet_spans(path)[first_lost_index : first_lost_index + 25]
    with path.open("r+b") as file:
        file.seek(spans[0][0])
        file.write(bytes(sum(spans[-1]) - spans[0][0]))
    measurement = tracer.video(path, Options(track=False))
    times_s = Rows.join(map(read_rows, measurement)).time_s
    with open_video(path) as sequential_reader:
        assert times_s.tolist() == [frame.time_s for frame in sequential_reader]
    assert len(times_s) < 460
    assert not measurement.metadata["complete"]


@pytest.mark.parametrize("seek_error_s", [10, 999])
def test_if_seeking_overshoots_the_video_is_read_from_its_start(tracer, long_video, monkeypatch, seek_error_s):
    original_seek = VideoDecoder.seek_to_time
    monkeypatch.setattr(
        VideoDecoder, "seek_to_time", lambda decoder, time_s: original_seek(decoder, time_s + seek_error_s)
    )
    assert assert_matches_single_segment(tracer, long_video, monkeypatch, start_s=40, end_s=140)["frames"] == 200


def test_a_killed_run_resumes_from_its_segment_files_and_gives_the_same_table_as_the_api(tracer, long_video, tmp_path):
    command = ["run", long_video, "-o", tmp_path, "--device", "cpu", "--workers"]
    with subprocess.Popen([*FACETRAIL_COMMAND, *map(str, command), "1"]) as facetrail_process:
        while not (segment_paths := list(tmp_path.rglob("*.part"))):
            assert facetrail_process.poll() is None
            time.sleep(0.005)
        facetrail_process.send_signal(signal.SIGKILL)
    # Zeroed scores in the first batch will show that the segment file is reused, and not computed again.
    with segment_paths[0].open("rb") as file:
        stored_batches = list(read_row_batches(file, 68))
    summary = read_verified_summary(segment_paths[0], 68)
    with segment_paths[0].open("wb") as file:
        writer = SegmentWriter(file, 68)
        writer.write_rows(stored_batches[0]._replace(score=0 * stored_batches[0].score))
        for rows in stored_batches[1:]:
            writer.write_rows(rows)
        writer.write_summary(summary)
    assert b"1 done, 0 skipped, 0 damaged, 0 failed: 600 frames" in run_facetrail(*command, 2).stderr
    actual_rows = read_rows(pq.read_table(tmp_path))
    expected_rows = Rows.join(map(read_rows, tracer.video(long_video)))
    assert actual_rows.score[0] == 0
    assert expected_rows.score[0] > 0
    marked_row_count = len(stored_batches[0].frame)
    for actual_column, expected_column in zip(actual_rows, expected_rows, strict=True):
        np.testing.assert_array_equal(actual_column[marked_row_count:], expected_column[marked_row_count:])
    assert not [*tmp_path.rglob("*.part*")]
