"""`crop` writes an aligned clip and the landmarks of each track, and validates its options."""

import shutil

import numpy as np
import pytest

from facetrail import Crop, Selection, Tracer, UsageError, crop, read_rows
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import DEMO_VIDEO, run_facetrail, run_ffmpeg
from support.playback import decode_rgb_frames, find_beep_time_s


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return a directory with a.mp4 and its run in out/.

    From 0.4 s to 2.4 s a face moves, rolls and approaches the
    camera. A beep starts at 1 s.
    """
    directory = tmp_path_factory.mktemp("run_directory")
    blank_images = [np.zeros((300, 400, 3), np.uint8)] * 10
    face_images = [
        render_astronaut(
            (150 + 2 * frame_index, 150), 0.9 + frame_index / 250, 25 * np.sin(frame_index / 15), (400, 300)
        )[0]
        for frame_index in range(50)
    ]
    silent_path = write_clip(directory / "silent.mkv", blank_images + face_images + blank_images)
    run_ffmpeg("-i", silent_path, "-f", "lavfi", "-i", "sine=d=1.8,adelay=1000", "-c:v", "copy", directory / "a.mp4")
    run_facetrail("run", "a.mp4", "-o", "out", cwd=directory)
    return directory


def test_clip_is_trimmed_upright_stable_and_in_sync_with_its_audio(run_directory, tmp_path):
    assert b"Wrote 1 clip to" in run_facetrail("crop", run_directory / "a.mp4", "-o", tmp_path).stderr
    clip = tmp_path / "a.mp4/face0.mp4"
    times_s, frames = decode_rgb_frames(clip)
    np.testing.assert_allclose(times_s, np.arange(50) / 25, atol=0.002)
    assert find_beep_time_s(clip) == pytest.approx(find_beep_time_s(run_directory / "a.mp4") - 0.4, abs=0.005)
    clip_rows = Tracer(device="cpu").frames(frames)
    arrays = np.load(clip.with_suffix(".npz"))
    assert frames[0].shape == (256, 256, 3)
    assert np.ptp(clip_rows.angles_deg[:, 2]) < 4
    assert np.abs(clip_rows.points_px[:, 30] - clip_rows.points_px[:, 30].mean(0)).max() < 6
    assert np.abs(clip_rows.points_px - arrays["points_px"]).mean() < 1.5
    source_points_px = arrays["points_px"] @ arrays["to_frame"][..., :2].mT + arrays["to_frame"][:, None, :, 2]
    table = read_rows(run_directory / "out/a.mp4.parquet")
    np.testing.assert_allclose(source_points_px, table.points_px[arrays["frame"]], atol=0.01)


@pytest.mark.parametrize("fps", [10, 60])
def test_mouth_clip_has_the_requested_frame_rate(run_directory, tmp_path, fps):
    [clip] = crop(run_directory / "a.mp4", tmp_path, Crop("mouth", 64, fps), table=run_directory / "out").clips
    times_s, frames = decode_rgb_frames(clip)
    arrays = np.load(clip.with_suffix(".npz"))
    np.testing.assert_allclose(times_s, np.arange(2 * fps) / fps, atol=0.002)
    np.testing.assert_allclose(arrays["time_s"] - 0.4, times_s, atol=0.025)
    assert find_beep_time_s(clip) == pytest.approx(find_beep_time_s(run_directory / "a.mp4") - 0.4, abs=0.005)
    assert frames[0].shape == (64, 64, 3)
    assert np.abs(arrays["points_px"][:, 48:].mean(1) - 31.5).max() < 5


@pytest.mark.parametrize(
    "filter_option", [{"min_seconds": 2.1}, {"min_size_px": 150}, {"max_turn_deg": 1}, {"min_quality": 1}]
)
def test_each_filter_excludes_a_track(run_directory, tmp_path, filter_option):
    assert crop(run_directory / "a.mp4", tmp_path, Crop(**filter_option), table=run_directory / "out")[:2] == ([], 1)
    assert not list(tmp_path.iterdir())


def test_directory_continues_after_failed_videos_and_overwrites_nothing(finished_run_directory, tmp_path):
    arguments = (
        "crop",
        finished_run_directory / "videos",
        "--table",
        finished_run_directory / "out",
        "-o",
        tmp_path,
        "--size",
        32,
    )
    stderr = run_facetrail(*arguments, expected_status=1).stderr.decode()
    assert "empty.mp4: has no table" in stderr
    assert "cut.mp4: damaged" in stderr
    assert "Wrote 5 clips" in stderr
    existing_path = tmp_path / "clip.mp4/face0.mp4"
    existing_path.write_text("existing")
    assert b"face0.mp4: exists" in run_facetrail(*arguments, expected_status=1).stderr
    assert existing_path.read_text() == "existing"


def test_one_face_can_be_selected_and_the_table_of_another_video_is_rejected(finished_run_directory, tmp_path):
    source = finished_run_directory / "videos/more/_two.mp4"
    assert [path.name for path in crop(source, tmp_path, Crop(), Selection(faces=[1])).clips] == ["face1.mp4"]
    shutil.copy(DEMO_VIDEO, tmp_path / "other.mp4")
    table = finished_run_directory / "out/more/%5Ftwo.mp4.parquet"
    assert (
        b"is not the table of"
        in run_facetrail("crop", "other.mp4", "--table", table, "-o", "x", cwd=tmp_path, expected_status=1).stderr
    )
    with pytest.raises(UsageError, match="give an even number"):
        Crop(size_px=65)


@pytest.mark.parametrize(
    ("field", "invalid_value", "message"),
    [
        ("min_quality", 5, "--min-quality 5: give a number from 0 to 1"),
        ("min_quality", "0.5", "--min-quality '0.5'"),
        ("max_turn_deg", 181, "--max-turn 181"),
        ("min_size_px", None, "--min-size None"),
        ("min_seconds", float("nan"), "--min-seconds nan"),
        ("fps", True, "--fps True"),
        ("size_px", 4096, "--size 4096"),
        ("part", "nose", "--part 'nose'"),
    ],
)
def test_invalid_field_is_rejected(field, invalid_value, message):
    with pytest.raises(UsageError, match=message):
        Crop(**{field: invalid_value})


def test_fields_are_converted_to_their_declared_types():
    options = Crop("mouth", 64.0, np.float32(25))
    assert (options.part.name, type(options.size_px), type(options.fps)) == ("MOUTH", int, float)
