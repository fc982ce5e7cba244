"""A segment file is an Arrow IPC stream, and one that is truncated or corrupt is computed again."""

import numpy as np
import pyarrow as pa
import pytest

from facetrail import Rows, Tracer
from facetrail.engine import segments
from facetrail.engine.row_stream import SegmentSummary, SegmentWriter, read_row_batches, read_verified_summary
from facetrail.engine.scheduler import Scheduler
from support.commands import run_ffmpeg

LANDMARK_COUNT = 2
SUMMARY = SegmentSummary(damage=None, decoder="cpu", is_last=True, has_shifted_timestamps=False)


@pytest.fixture
def segment_file(tmp_path):
    """The path of a valid segment file with three random rows, and those rows."""
    generator = np.random.default_rng(0)
    rows = Rows(
        *(
            generator.uniform(1, 99, (3, *column.shape[1:])).astype(column.dtype)
            for column in Rows.empty(LANDMARK_COUNT)
        )
    )
    path = tmp_path / "a.part"
    with path.open("wb") as file:
        writer = SegmentWriter(file, LANDMARK_COUNT)
        writer.write_rows(rows)
        writer.write_summary(SUMMARY)
    return path, rows


def assert_has_rows(path, expected_rows):
    """Assert that the segment file at `path` contains exactly `expected_rows`."""
    with path.open("rb") as file:
        np.testing.assert_equal(Rows.join(read_row_batches(file, LANDMARK_COUNT)), expected_rows)


def test_a_segment_file_is_an_arrow_stream(segment_file):
    path, rows = segment_file
    assert pa.ipc.open_stream(path.read_bytes()).read_all()["time_s"].to_pylist() == rows.time_s.tolist()
    assert read_verified_summary(path, LANDMARK_COUNT) == SUMMARY
    assert_has_rows(path, rows)


def test_no_truncated_or_corrupt_file_passes_with_other_content(segment_file):
    path, rows = segment_file
    file_bytes = path.read_bytes()
    for byte_offset in range(len(file_bytes)):
        for corrupt_data in (
            file_bytes[:byte_offset],
            file_bytes[:byte_offset] + bytes([file_bytes[byte_offset] ^ 0x55]) + file_bytes[byte_offset + 1 :],
        ):
            path.write_bytes(corrupt_data)
            summary = read_verified_summary(path, LANDMARK_COUNT)
            if summary is not None:  # the byte was padding
                assert summary == SUMMARY
                assert_has_rows(path, rows)


def test_a_segment_with_an_invalid_file_is_computed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_S", 5)
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=10:d=20", "-g", 10, tmp_path / "a.mp4")
    tracer = Tracer(device="cpu")
    measurement = tracer.video(tmp_path / "a.mp4")
    run_to_completion = Scheduler(tracer.pipeline.backend).run_task
    batches = []
    planned_segments = run_to_completion(measurement.process_or_split_video(batches.append))
    segment_files = {
        segment: tmp_path / f"{segment_index}.part" for segment_index, segment in enumerate(planned_segments)
    }
    for segment, path in segment_files.items():
        with path.open("wb") as file:
            run_to_completion(measurement.write_segment_file(segment, file))
    empty_path, truncated_path, missing_path, _ = segment_files.values()
    empty_path.write_bytes(b"")
    truncated_path.write_bytes(truncated_path.read_bytes()[:20_000])
    missing_path.unlink()
    run_to_completion(measurement.stitch_segment_files(batches.append, segment_files))
    assert Rows.join(batches).frame.tolist() == list(range(200))
