"""Several runs, and other programs, may write to one output directory at the same time."""

from unittest import mock

import pytest

from facetrail.runner.locks import remove_stale_files
from support.copy_jobs import (
    SteppedRun,
    fail_to_load_context,
    make_jobs,
    read_table_texts,
    run_copy_jobs,
    write_text_file,
)

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def test_two_runs_divide_the_jobs():
    for video_stem in "abc":
        write_text_file(f"in/{video_stem}.mp4", video_stem)
    first_run = SteppedRun("in")
    second_run = SteppedRun("in")
    executed_job, abandoned_job = first_run.claim_jobs(2)
    assert len(second_run.execute_all_jobs()) == 1
    assert len(second_run) == 2
    assert read_table_texts() == {"c": "c"}
    first_run.execute_job(executed_job)
    first_run.close()
    assert [job.video_name for job in second_run.claim_jobs(3)] == [abandoned_job.video_name]
    assert [outcome.status for outcome in second_run.skipped_outcomes] == ["done"]


def test_a_run_waits_for_the_table_that_another_is_writing(capsys):
    write_text_file("siteA/zoom.mp4", "A")
    write_text_file("siteB/zoom.mp4", "B")
    other_run = SteppedRun("siteA")
    [job] = other_run.claim_jobs(1)
    with mock.patch("facetrail.runner.run.time") as time_mock:
        time_mock.sleep.side_effect = lambda duration_s: other_run.execute_job(job)
        assert not run_copy_jobs("siteB", context_loader=fail_to_load_context)
    assert "is the table of" in capsys.readouterr().err
    assert read_table_texts() == {"zoom": "A"}


def test_a_file_that_appears_at_the_table_path_during_the_job_is_not_replaced():
    write_text_file("a.mp4")
    run = SteppedRun("a.mp4")
    [job] = run.claim_jobs(1)
    write_text_file(job.table_path, "unrelated")
    assert "was not written by facetrail" in run.execute_job(job).failure
    assert read_table_texts() == {"a": "unrelated"}


def test_only_the_files_of_dead_runs_are_removed_as_stale():
    write_text_file("a.mp4")
    live_run = SteppedRun("a.mp4")
    [live_job] = live_run.claim_jobs(1)
    [dead_job] = make_jobs("b.mp4")
    for path in (live_job.partial_path, dead_job.partial_path, dead_job.get_state_path(".draft")):
        write_text_file(path)
    state_directory = live_job.partial_path.parent
    remove_stale_files(state_directory)
    assert [path for path in state_directory.iterdir() if path.suffix != ".lock"] == [live_job.partial_path]
