"""An input's memory is freed after use, and a failed allocation is reported as such."""

import gc
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest

from facetrail import InputError, Options, Tracer
from facetrail.core.types import Frame
from facetrail.runner.inputs import InputFiles
from facetrail.runner.jobs import plan_jobs
from facetrail.runner.outcome import make_failure_outcome
from facetrail.video.decode import VideoDecoder
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import run_command


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("scenario", ["complete", "early exit", "damaged", "failed"])
def test_frames_and_decoder_are_freed_without_the_garbage_collector(finished_run_directory, threads, scenario):
    tracer = Tracer(device="cpu", threads=threads)
    source = finished_run_directory / ("videos/more/cut.mp4" if scenario == "damaged" else "videos/clip.mp4")
    options = Options(start_s=99 if scenario == "failed" else None)

    def run_inference():
        """Iterate over the results for `source` as `scenario` specifies, and return the iterated object."""
        video = tracer.video(source, options)
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            for _ in video:
                if scenario == "early exit":
                    break
        return video

    def count_large_objects():
        """Return the number of live frames and decoders."""
        return sum(
            type(instance) in (av.VideoFrame, av.VideoCodecContext, VideoDecoder, Frame)
            for instance in gc.get_objects()
        )

    run_inference()  # loading the kernels creates reference cycles of its own
    gc.collect()
    gc.disable()
    try:
        initial_count = count_large_objects()
        retained_videos = [run_inference() for _ in range(3)]
        assert (len(retained_videos), count_large_objects()) == (3, initial_count)
    finally:
        gc.enable()


MEMORY_LIMIT_SCRIPT = """
import pathlib, resource, sys
from facetrail.video.reader import open_video

with open_video(pathlib.Path(sys.argv[1])):
    pass
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for free_mib in range(2, 200, 3):
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (free_mib << 20), -1))
    try:
        with open_video(pathlib.Path(sys.argv[2])) as video:
            print(sum(1 for _ in video), video.damage)
    except MemoryError:
        print("no memory")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize(("filename", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_failed_allocation_in_the_decoder_is_not_damage(tmp_path, filename, codec):
    small_path = write_clip(tmp_path / f"small{filename}", [render_astronaut()[0]], codec=codec)
    large_path = write_clip(
        tmp_path / filename,
        [np.full((1080, 1920, 3), 9 * frame_index, np.uint8) for frame_index in range(8)],
        codec=codec,
    )
    output_lines = (
        run_command([sys.executable, "-c", MEMORY_LIMIT_SCRIPT, small_path, large_path]).stdout.decode().splitlines()
    )
    assert set(output_lines) == {"no memory", "8 None"}


def test_job_result_reports_a_failed_allocation():
    [job] = plan_jobs(InputFiles([Path("a.mp4")]), Path("out"), None)
    for error in (MemoryError(), av.MemoryError(12, "Cannot allocate memory")):
        assert make_failure_outcome(job, error).failure == "a.mp4: ran out of memory; try fewer --workers"
