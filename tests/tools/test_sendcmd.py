"""`export --to sendcmd`: its files, and the crop that its printed ffmpeg command makes."""

import os
import shlex
import shutil
from itertools import pairwise
from types import SimpleNamespace

import av
import numpy as np
import pytest

from facetrail import Tracer, export
from facetrail.tools.export import ffmpeg_command
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import DEMO_VIDEO, run_command, run_facetrail, run_ffmpeg
from support.synthetic_scenes import clip_images_to_uint8, load_background, render_scene

NOSE_TIP_INDEX = 30


def decode_rgb_frames(path):
    """Return the frames of the video at `path`, each as RGB [H, W, 3]."""
    with path.open("rb") as file, av.open(file) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode()]


def test_table_with_several_faces_requires_the_face_option(finished_run_directory, tmp_path):
    process = run_facetrail(
        "export",
        finished_run_directory / "out/more/cut.mp4.parquet",
        "--to",
        "sendcmd",
        cwd=tmp_path,
        expected_status=1,
    )
    assert b"one of its ids: 0, 1" in process.stderr


def test_crop_follows_the_face_and_is_stationary_in_a_gap(tmp_path):
    video_name = "-it's [a]; b,c:d=$(e) \\.mp4"
    gap_indices = range(30, 40)
    images = [render_astronaut((150 + 4 * frame_index, 200), image_size_px=(640, 400))[0] for frame_index in range(70)]
    for frame_index in gap_indices:
        images[frame_index][140:260, 190:400] = 110  # a gray patch occludes the face
    write_clip(
        tmp_path / video_name, images, times_ms=[40 * frame_index + 15 * (frame_index % 2) for frame_index in range(70)]
    )
    run_facetrail("run", f"./{video_name}", "-o", "out", cwd=tmp_path)
    command = run_facetrail(
        "export", f"out/{video_name}.parquet", "--to", "sendcmd", "--face", 0, cwd=tmp_path
    ).stdout.decode()
    run_command(["sh", "-c", command], cwd=tmp_path, input=b"")
    cropped_frames = decode_rgb_frames(tmp_path / shlex.split(command)[-1])
    assert len(cropped_frames) == 70
    nose_tips_px = Tracer(device="cpu").frames(cropped_frames).points_px[:, NOSE_TIP_INDEX]
    assert np.isnan(nose_tips_px[:, 0]).nonzero()[0].tolist() == list(gap_indices)
    assert np.nanmax(np.abs(nose_tips_px / len(cropped_frames[0]) - [0.5, 0.55])) < 0.1
    # The patch is stationary in the video, so it is in a stationary crop too.
    patch_edges_px = [
        np.argmax(cropped_frames[frame_index][50:120, :, 1].mean(axis=0) < 115) for frame_index in gap_indices
    ]
    assert np.ptp(patch_edges_px) <= 1  # compression moves an edge that much
    assert patch_edges_px[0] > 5


def test_command_crops_the_stream_that_was_analyzed(tmp_path):
    still_image_input = "-f", "lavfi", "-i", "color=s=800x800:r=1:d=2"
    run_ffmpeg(*still_image_input, "-i", DEMO_VIDEO, "-map", "0", "-map", "1", "-c:v:1", "copy", tmp_path / "a.mp4")
    run_facetrail("run", "a.mp4", "-o", "out", cwd=tmp_path)
    command = run_facetrail("export", "out/a.mp4.parquet", "--to", "sendcmd", cwd=tmp_path).stdout.decode()
    run_command(["sh", "-c", command], cwd=tmp_path, input=b"")
    with av.open(tmp_path / "a.mp4.face0.mp4") as container:
        assert container.streams.video[0].frames == 50


def test_each_requested_face_gets_a_file_of_adjoining_intervals(finished_run_directory, tmp_path):
    arguments = (
        "export",
        finished_run_directory / "out/more/%5Ftwo.mp4.parquet",
        "--to",
        "sendcmd",
        "--face",
        0,
        "--face",
        1,
    )
    assert len(run_facetrail(*arguments, cwd=tmp_path).stdout.splitlines()) == 2
    assert sorted(path.name[-9:] for path in tmp_path.iterdir()) == ["face0.cmd", "face1.cmd"]
    intervals = [line.split()[0].split("-") for line in min(tmp_path.iterdir()).read_text().splitlines()]
    assert len(intervals) > 20
    assert all(interval[1] == next_interval[0] for interval, next_interval in pairwise(intervals))
    assert b"give a directory" in run_facetrail(*arguments, "-o", "one.cmd", cwd=tmp_path, expected_status=2).stderr


@pytest.mark.parametrize(
    ("video_name", "output_name"), [("a.mp4", "a.cmd"), ("a.mp4", "a"), ("a.face0.mp4", "a.face0.cmd")]
)
def test_neither_export_nor_its_command_overwrites_a_video(tmp_path, video_name, output_name):
    shutil.copy(DEMO_VIDEO, tmp_path / video_name)
    run_facetrail("run", video_name, "-o", "out", cwd=tmp_path)
    arguments = "export", f"out/{video_name}.parquet", "--to", "sendcmd", "--overwrite"
    assert b"is the input" in run_facetrail(*arguments, "-o", video_name, cwd=tmp_path, expected_status=2).stderr
    command = run_facetrail(*arguments, "-o", output_name, cwd=tmp_path).stdout.decode()
    run_command(["sh", "-c", command], cwd=tmp_path, input=b"y\n")
    cropped_path = tmp_path / shlex.split(command)[-1]
    cropped_path.write_text("existing content")
    run_command(["sh", "-c", f"{command.strip()} || true"], cwd=tmp_path, input=b"y\n")
    assert (tmp_path / video_name).read_bytes() == DEMO_VIDEO.read_bytes()
    assert cropped_path.read_text() == "existing content"


def test_portrait_crop_follows_the_main_face_across_shots(tmp_path):
    shots = [
        render_scene(load_background(0), (0, 90, 130, 90, 0), (1, 380, 130, 50, 0)),
        render_scene(load_background(1), (2, 370, 130, 90, 0)),
    ]
    write_clip(tmp_path / "a.mp4", clip_images_to_uint8([shots[0]] * 10 + [shots[1]] * 10))
    run_facetrail("run", "a.mp4", "-o", "out", cwd=tmp_path)
    arguments = "export", "out/a.mp4.parquet", "--to", "sendcmd", "--main", "--aspect", "9:16"
    run_command(["sh", "-c", run_facetrail(*arguments, cwd=tmp_path).stdout.decode()], cwd=tmp_path, input=b"")
    cropped_frames = decode_rgb_frames(tmp_path / "a.mp4.face0.mp4")
    assert np.shape(cropped_frames) == (20, 270, 150, 3)
    assert np.abs(Tracer(device="cpu").frames(cropped_frames).points_px[:, NOSE_TIP_INDEX, 0] - 75).max() < 6


@pytest.mark.parametrize(("help_text", "expected"), [("-apply_cropping", ["-apply_cropping", "codec"]), ("", [])])
def test_clean_aperture_is_disabled_if_ffmpeg_has_the_option(finished_run_directory, tmp_path, help_text, expected):
    (tmp_path / "ffmpeg").write_text(f"#!/bin/sh\necho {help_text}")
    (tmp_path / "ffmpeg").chmod(0o755)
    environment = os.environ | {"PATH": str(tmp_path)}
    process = run_facetrail(
        "export", finished_run_directory / "out/clip.mp4.parquet", "--to", "sendcmd", cwd=tmp_path, env=environment
    )
    arguments = shlex.split(process.stdout.decode())
    assert arguments[arguments.index("-n") + 1 : arguments.index("-i")] == expected


def test_command_has_double_quotes_on_windows(finished_run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(ffmpeg_command, "sys", SimpleNamespace(platform="win32"))
    [command] = export(finished_run_directory / "out/clip.mp4.parquet", "sendcmd", tmp_path / "a b.cmd").commands
    assert command.endswith(f'"{tmp_path}/a b.face0.mp4"')
