"""A long video's job is split into segment jobs, whose files later runs reuse, and ends with a stitch job."""

from dataclasses import replace
from pathlib import Path

import pytest

from facetrail.core.options import Options
from facetrail.core.types import Segment
from facetrail.runner.jobs import StitchJob
from facetrail.runner.outcome import SegmentPlan
from facetrail.tables.manifest import JobResult
from support.copy_jobs import SETTINGS, SteppedRun, write_text_file

pytestmark = pytest.mark.usefixtures("empty_working_directory")

SEGMENTS = [Segment(end_s=90), Segment(90, 180), Segment(180)]


def start_split_run(settings=SETTINGS):
    """Claim the job of a.mp4 and split it into SEGMENTS. Return the run and that job."""
    run = SteppedRun("a.mp4", settings=settings)
    [job] = run.claim_jobs(1)
    assert run.record_result(job, SegmentPlan(SEGMENTS)) is None
    return run, job


def test_the_stitch_job_follows_the_last_segment_and_its_outcome_is_that_of_the_input():
    write_text_file("a.mp4")
    run, input_job = start_split_run()
    for segment_job in run.claim_jobs(len(SEGMENTS)):
        assert len(run) == 0
        write_text_file(segment_job.partial_path, str(segment_job.segment))
        assert run.record_result(segment_job, JobResult()) is None
    [stitch_job] = run.claim_jobs(2)
    assert isinstance(stitch_job, StitchJob)
    assert [path.read_text() for path in stitch_job.segment_files.values()] == list(map(str, SEGMENTS))
    assert stitch_job.partial_path == input_job.partial_path
    assert run.record_result(stitch_job, JobResult(5)) == (input_job, JobResult(5))
    run.close()


def test_segment_files_survive_a_failure_and_are_reused_only_with_the_same_options():
    write_text_file("a.mp4")
    run, input_job = start_split_run()
    successful_job, failing_job = run.claim_jobs(2)
    write_text_file(successful_job.partial_path)
    assert run.record_result(failing_job, JobResult(failure="died")) is None
    job, outcome = run.record_result(successful_job, JobResult())
    assert job == input_job
    assert run.commit_job(job, outcome).failure == "died"
    assert len(run) == 0
    exact_settings = replace(SETTINGS, options=Options(exact=True))
    for settings, expected_segments in ((SETTINGS, SEGMENTS[1:]), (exact_settings, SEGMENTS[:2])):
        run, _ = start_split_run(settings)
        assert [job.segment for job in run.claim_jobs(2)] == expected_segments
        run.close()
    assert not list(Path("out").rglob("*.part"))
