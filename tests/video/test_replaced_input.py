"""An input that is replaced while it is read fails, and no result mixes two videos."""

import os
import shutil
from pathlib import Path

import pytest

from facetrail import InputError, Options, Tracer, blur, crop, export
from facetrail.core.types import Segment
from facetrail.engine.scheduler import Scheduler
from facetrail.model.bundle import find_model
from facetrail.runner.inference_job import run_inference_job
from facetrail.runner.job_queue import JobQueue
from facetrail.runner.jobs import Job, RunSettings, SegmentJob
from facetrail.tables import Format
from facetrail.tables.manifest import JobResult
from facetrail.tools.clips.crop import _ClipWriter
from facetrail.tools.visualization.overlay import OverlayLabels
from facetrail.tools.visualization.render import write_overlay_video
from facetrail.video import reader
from facetrail.video.reader import VideoReader, open_video
from support.commands import DEMO_VIDEO, run_facetrail, run_ffmpeg

EXPECTED_MESSAGE = "a.mp4: the file changed while it was read"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A directory with a video, its run in out/, and a flipped copy of the video that is padded to the same size."""
    directory = tmp_path_factory.mktemp("template")
    run_ffmpeg("-i", DEMO_VIDEO, "-an", "-frames:v", 12, "-crf", 15, directory / "a.mp4")
    run_ffmpeg("-i", DEMO_VIDEO, "-an", "-frames:v", 12, "-vf", "hflip", directory / "other.mp4")
    os.truncate(directory / "other.mp4", (directory / "a.mp4").stat().st_size)
    run_facetrail("run", "a.mp4", "-o", "out", cwd=directory)
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    """Run each test in a fresh copy of the template directory."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def replace_by_renaming():
    """Rename other.mp4 to a.mp4, so that the path a.mp4 refers to a different inode."""
    os.replace("other.mp4", "a.mp4")


def rewrite_in_place():
    """Overwrite a.mp4 with other.mp4, and keep its inode, size and modification time."""
    status = os.stat("a.mp4")
    with open("a.mp4", "r+b") as file:
        file.write(Path("other.mp4").read_bytes())
    os.utime("a.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))


def rewrite_with_longer_video():
    """Overwrite a.mp4 in place with other.mp4 and 5000 bytes of padding, which changes its size."""
    Path("a.mp4").write_bytes(Path("other.mp4").read_bytes() + bytes(5000))


def run_inference():
    """Process a.mp4 on the CPU, and return the list of results."""
    return list(Tracer(device="cpu").video("a.mp4"))


def render_video():
    """Write the overlay video of a.mp4 to result/a.mp4."""
    arguments = Tracer(device="cpu"), Options(), lambda fraction: None, False, OverlayLabels(False, False), print
    write_overlay_video(Path("a.mp4"), Path("result/a.mp4"), False, *arguments)


COMMANDS = {
    "tracer": run_inference,
    "render": render_video,
    "blur": lambda: blur("a.mp4", "result/a.mp4"),
    "blur_keep": lambda: blur("a.mp4", "result/a.mp4", keep=[0]),
    "crop": lambda: crop("a.mp4", "result"),
    "export": lambda: export("out/a.mp4.parquet", "pts", "images", videos="."),
}


def list_output_files():
    """Return the paths of all files below result/."""
    return [path for path in Path("result").rglob("*") if path.is_file()]


@pytest.mark.parametrize("replace_input", [replace_by_renaming, rewrite_in_place, rewrite_with_longer_video])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_replacement_during_a_pass_fails(monkeypatch, command, replace_input):
    pending_replacements = [replace_input]

    def iterate_after_replacement(video):
        if pending_replacements:
            pending_replacements.pop()()
        return video._frames

    monkeypatch.setattr(VideoReader, "__iter__", iterate_after_replacement)
    with pytest.raises(InputError, match=EXPECTED_MESSAGE):
        COMMANDS[command]()
    assert not list_output_files()


@pytest.mark.parametrize(("command", "pass_index"), [("blur", 1), ("blur_keep", 2), ("blur_keep", 3), ("crop", 1)])
def test_a_replacement_before_a_later_pass_fails(monkeypatch, command, pass_index):
    get_input_version = reader.get_input_version
    opened_paths = []

    def replace_before_opening(path):
        if len(opened_paths) == pass_index:
            replace_by_renaming()
        opened_paths.append(path)
        return get_input_version(path)

    monkeypatch.setattr(reader, "get_input_version", replace_before_opening)
    monkeypatch.setattr("facetrail.engine.measurement.get_input_version", replace_before_opening)
    with pytest.raises(InputError, match=EXPECTED_MESSAGE):
        COMMANDS[command]()
    assert not list_output_files()


def test_crop_removes_the_clips_that_it_finished_before_a_replacement(monkeypatch):
    finish_clip = _ClipWriter.finish

    def finish_and_replace(clip):
        finish_clip(clip)
        assert list_output_files()
        replace_by_renaming()

    monkeypatch.setattr(_ClipWriter, "finish", finish_and_replace)
    with pytest.raises(InputError, match=EXPECTED_MESSAGE):
        COMMANDS["crop"]()
    assert not list_output_files()


def test_a_run_computes_no_segment_and_keeps_no_table_of_a_replaced_input():
    Path("result/_facetrail").mkdir(parents=True)
    settings = RunSettings(find_model("default"), "cpu", Options())
    job = Job(Path("a.mp4"), "a.mp4", Path("result/a.mp4.parquet"), Format.PARQUET, Path("result"))
    queue = JobQueue([job], settings, False, lambda job, outcome: None)
    [job] = queue.claim_jobs(1)
    rewrite_in_place()
    tracer = Tracer(device="cpu")
    scheduler = Scheduler(tracer.pipeline.backend)
    segment_job = SegmentJob.from_job(job, Segment(end_s=90))
    with pytest.raises(InputError, match=EXPECTED_MESSAGE):
        scheduler.run_task(run_inference_job(tracer, scheduler, settings.options, segment_job, lambda progress: None))
    assert EXPECTED_MESSAGE in queue.commit_job(job, JobResult()).failure
    assert not job.table_path.exists()


def test_a_replaced_image_of_a_sequence_fails():
    Path("images").mkdir()
    run_ffmpeg("-i", "a.mp4", "images/%d.png")
    with pytest.raises(InputError, match="images: the file changed"), open_video(Path("images"), sequence_fps=25):
        shutil.copy("images/1.png", "images/9.png")


def test_a_change_of_permissions_or_of_the_name_is_no_replacement():
    with open_video(Path("a.mp4")) as video:
        os.chmod("a.mp4", 0o444)
        next(iter(video))
        os.rename("a.mp4", "moved.mp4")
        assert (len(list(video)), video.damage) == (11, None)
