"""The progress bar of a run."""

from facetrail.runner.outcome import JobProgress
from facetrail.runner.progress import ProgressReporter
from support.copy_jobs import make_jobs


def test_the_bar_weights_inputs_by_size_and_excludes_skipped_ones(empty_working_directory):
    reporter = ProgressReporter(quiet=True)
    finished_job, running_job, skipped_job = make_jobs("a.mp4", "b.mp4", "c.mp4")
    reporter.set_input_sizes({finished_job: 100, running_job: 300, skipped_job: 5000})
    reporter.skip_job(skipped_job)
    reporter.update_job(finished_job, JobProgress(3, 0.5))
    reporter.update_job(running_job, JobProgress(4, 0.5))
    reporter.finish_job(finished_job, 7)
    [task] = reporter.progress_bar.tasks
    assert (task.completed, task.total) == (250, 400)
    assert task.description.startswith("2/3 inputs, 11 frames")
