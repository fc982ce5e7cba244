"""The `render` command."""

import cv2
import numpy as np
import pytest

from facetrail import read_rows
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import DEMO_VIDEO, run_facetrail, run_ffmpeg, run_shell
from support.playback import TIMES_MS, decode_rgb_frames, find_beep_time_s


def test_frame_index_and_quality_labels_are_drawn_on_request(finished_run_directory, tmp_path):
    arguments = "render", DEMO_VIDEO, "--table", finished_run_directory / "out/clip.mp4.parquet", "-o"
    for output_stem, flags in (("plain", []), ("numbers", ["--frame-numbers"]), ("quality", ["--quality"])):
        run_facetrail(*arguments, tmp_path / f"{output_stem}.nut", *flags)
    plain_image, index_image, quality_image = (
        decode_rgb_frames(tmp_path / f"{output_stem}.nut")[1][20] for output_stem in ("plain", "numbers", "quality")
    )
    assert np.argwhere((index_image != plain_image).any(2)).max() < 40
    top_px = read_rows(finished_run_directory / "out/clip.mp4.parquet").box_px[20, 1]
    assert top_px - 40 < np.argwhere((quality_image != plain_image).any(2))[:, 0].mean() < top_px


@pytest.mark.parametrize(
    ("audio_codec", "output_name"),
    [
        ("aac", "b.mp4"),
        ("aac", "b.mkv"),
        ("aac", "b.webm"),
        ("aac", "b.nut"),
        ("wmav2", "b.mp4"),
        ("pcm_s16le", "b.mov"),
    ],
)
def test_timestamps_and_audio_are_preserved(tmp_path, audio_codec, output_name):
    silent_video = write_clip(tmp_path / "silent.mkv", [render_astronaut()[0]] * 12, times_ms=TIMES_MS)
    source = tmp_path / ("a.mp4" if audio_codec == "aac" else "a.mkv")
    beep_filter = "sine=d=0.4,adelay=400"
    run_ffmpeg(
        "-copyts", "-i", silent_video, "-f", "lavfi", "-i", beep_filter, "-c:v", "copy", "-c:a", audio_codec, source
    )
    run_facetrail("render", source, "-o", tmp_path / output_name)
    np.testing.assert_allclose(decode_rgb_frames(tmp_path / output_name)[0], decode_rgb_frames(source)[0], atol=0.008)
    assert find_beep_time_s(tmp_path / output_name) == pytest.approx(find_beep_time_s(source), abs=0.01)
    assert find_beep_time_s(source) == pytest.approx(0.4, abs=0.05)


def test_rendering_from_a_table_matches_inference_through_pipes(finished_run_directory, tmp_path):
    table = finished_run_directory / "out/clip.mp4.parquet"
    run_facetrail("render", DEMO_VIDEO, "--table", table, "-o", tmp_path / "a.nut")
    stream = run_ffmpeg("-i", DEMO_VIDEO, "-c", "copy", "-f", "matroska", "-")
    (tmp_path / "b.nut").write_bytes(run_facetrail("render", "-", "-o", "-", "--device", "cpu", input=stream).stdout)
    frames = np.array(decode_rgb_frames(tmp_path / "a.nut")[1], int)
    np.testing.assert_array_equal(frames, decode_rgb_frames(tmp_path / "b.nut")[1])
    assert np.median(np.abs(frames - decode_rgb_frames(DEMO_VIDEO)[1])) <= 2
    for frame, (x, y) in zip(frames, read_rows(table).points_px[:, 48].round().astype(int), strict=True):
        assert frame[y, x, 1] - frame[y, x, 0] > 40


def test_rotated_video_with_odd_dimensions_matches_the_still_image(tmp_path):
    rotated_image = np.rot90(render_astronaut(image_size_px=(321, 241))[0], -1)
    write_clip(
        tmp_path / "a.mp4",
        [rotated_image] * 2,
        pix_fmt="yuv444p",
        display_rotation=(90, False),
        codec_options={"qp": "0"},
    )
    cv2.imwrite(str(tmp_path / "a.png"), render_astronaut(image_size_px=(321, 241))[0][..., ::-1])
    run_facetrail("render", "a.mp4", "-o", "b.mp4", cwd=tmp_path)
    run_facetrail("render", "a.png", "-o", "b.png", cwd=tmp_path)
    frame = decode_rgb_frames(tmp_path / "b.mp4")[1][0]
    image = cv2.imread(str(tmp_path / "b.png"))[..., ::-1]
    assert (frame.shape, image.shape) == ((242, 322, 3), (241, 321, 3))
    assert np.abs(frame[:-1, :-1].astype(int) - image).mean() < 4


def test_mismatched_tables_and_invalid_outputs_are_rejected(finished_run_directory, tmp_path):
    run_ffmpeg("-i", DEMO_VIDEO, "-frames:v", 9, tmp_path / "short.mp4")
    run_ffmpeg("-itsscale", 2, "-i", DEMO_VIDEO, "-c", "copy", tmp_path / "slow.mp4")
    run_ffmpeg("-stream_loop", 1, "-i", DEMO_VIDEO, "-c", "copy", tmp_path / "long.mp4")
    run_ffmpeg("-i", DEMO_VIDEO, "-vf", "hflip", tmp_path / "other.mp4")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for video, output, expected_status, expected_message in [
        (finished_run_directory / "videos/more/_two.mp4", "b.mp4", 1, "its frames are 384x384, not 640x240"),
        ("short.mp4", "b.mp4", 1, "the video has no frame 9"),
        ("slow.mp4", "b.mp4", 1, "its frame 3 is at 0.12 s"),
        ("long.mp4", "b.mp4", 1, "it was made from 50 frames, and the video has more"),
        ("other.mp4", "b.mp4", 1, "no face is at its landmarks"),
        ("missing.mp4", "b.mp4", 1, "missing.mp4: No such file"),
        (DEMO_VIDEO, "b.png", 2, "an image can't store"),
        (DEMO_VIDEO, "b.avi", 2, "give a name that ends in"),
        (DEMO_VIDEO, "short.mp4", 2, "exists"),
        ("short.mp4", "./short.mp4", 2, "is the input"),
    ]:
        process = run_facetrail(
            "render",
            video,
            "-o",
            output,
            "--table",
            finished_run_directory / "out/clip.mp4.parquet",
            cwd=tmp_path,
            expected_status=expected_status,
        )
        assert expected_message in process.stderr.decode()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_partial_table_is_drawn_on_a_transcoded_copy(tmp_path):
    run_facetrail("run", DEMO_VIDEO, "-o", "t.parquet", "--start", 0.4, "--end", 1.5, "--every", 3, cwd=tmp_path)
    run_ffmpeg("-i", DEMO_VIDEO, "-crf", 32, tmp_path / "copy.mkv")
    run_ffmpeg("-i", DEMO_VIDEO, "-vf", "boxblur=40", tmp_path / "blurred.mkv")
    run_facetrail("render", "copy.mkv", "--table", "t.parquet", "-o", "a.nut", cwd=tmp_path)
    arguments = "render", "blurred.mkv", "--table", "t.parquet", "-o", "b.nut"
    assert b"add --trust-table" in run_facetrail(*arguments, cwd=tmp_path, expected_status=1).stderr
    run_facetrail(*arguments, "--trust-table", cwd=tmp_path)
    assert len(decode_rgb_frames(tmp_path / "a.nut")[0]) == len(decode_rgb_frames(tmp_path / "b.nut")[0]) == 50


def test_closed_output_pipe_is_not_an_error():
    process = run_shell(f"facetrail render '{DEMO_VIDEO}' -o - --quiet | head -c 3")
    assert (process.stdout, process.stderr) == (b"nut", b"")
