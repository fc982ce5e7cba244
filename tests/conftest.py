"""Fixtures that the tests of several packages use."""

import os
import shutil

import numpy as np
import pytest

from facetrail_kernels.device import CudaDevice
from support.astronaut import render_astronaut
from support.clips import create_quadrant_image, read_packet_spans, write_clip
from support.commands import DEMO_VIDEO, run_facetrail


@pytest.fixture(scope="session")
def gpu():
    """Return the CUDA device. Without one the test is skipped, or fails if FACETRAIL_REQUIRE_GPU is 1."""
    try:
        return CudaDevice()
    except (ImportError, RuntimeError) as error:
        if os.environ.get("FACETRAIL_REQUIRE_GPU") == "1":
            pytest.fail(f"no GPU: {error}")
        pytest.skip(f"no GPU: {error}")


@pytest.fixture(scope="session")
def finished_run_directory(tmp_path_factory):
    """Return a directory with inputs in videos/ and the output of their run in out/. Tests must not modify it.

    The inputs are clip.mp4 (one face) and, in more/, _two.mp4 (two faces and audio), faceless.mkv, cut.mp4 (truncated
    after 10 frames) and empty.mp4.
    """
    directory = tmp_path_factory.mktemp("finished")
    subdirectory = directory / "videos/more"
    subdirectory.mkdir(parents=True)
    shutil.copy(DEMO_VIDEO, directory / "videos/clip.mp4")
    two_face_images = [
        np.hstack([render_astronaut((120 + 2 * frame_index, 120))[0], render_astronaut(scale=0.7)[0]])
        for frame_index in range(30)
    ]
    write_clip(subdirectory / "_two.mp4", two_face_images, audio_duration_s=1.2)
    write_clip(subdirectory / "faceless.mkv", [create_quadrant_image()] * 4)
    truncated_path = write_clip(
        subdirectory / "cut.mp4", two_face_images, muxer_options={"movflags": "faststart"}, codec_options={"bf": "0"}
    )
    os.truncate(truncated_path, read_packet_spans(truncated_path)[10][0])
    (subdirectory / "empty.mp4").touch()
    run_facetrail("run", "videos", "-o", "out", "--device", "cpu", cwd=directory, expected_status=1)
    return directory
