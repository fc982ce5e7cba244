"""The main loop of a run: skip the tables that are up to date, submit the other jobs, and report the outcomes."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail.runner.job_queue import JobQueue
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.locks import has_file_locks, remove_stale_files
from facetrail.runner.outcome import JobProgress, raise_if_disk_full
from facetrail.runner.pool import POLL_INTERVAL_S, Executor
from facetrail.runner.progress import ProgressReporter
from facetrail.runner.stats import RunStats
from facetrail.tables.manifest import STATE_DIRECTORY, list_source_files


def run_jobs(
    jobs: Sequence[Job],
    settings: RunSettings,
    reporter: ProgressReporter,
    executor: Executor,
    overwrite: bool = False,
    final_message: str | None = None,
) -> bool:
    """Run `jobs`, which share an output directory, on `executor`. Return whether every input has a complete table.

    The executor is closed afterwards. `final_message` is shown before the summary.
    """
    if not jobs:
        reporter.log_info(final_message)
        return True
    output_directory = jobs[0].output_directory
    _prepare_state_directory(output_directory)
    if not has_file_locks(output_directory / STATE_DIRECTORY):
        reporter.log_error(
            f"{output_directory}: its file system has no locks, so no other run may use it at the same time"
        )
    stats = RunStats(output_directory, reporter)
    input_sizes_bytes = {job: get_input_size_bytes(job.source) for job in jobs}
    reporter.set_input_sizes(input_sizes_bytes)
    # The largest inputs start first, so that the run does not end with one of them on a single core.
    sorted_jobs = sorted(jobs, key=lambda job: -input_sizes_bytes[job])
    queue = JobQueue(sorted_jobs, settings, overwrite, stats.record_skipped_job)
    try:
        with reporter.progress_bar, closing(queue), closing(executor):
            _drain_queue(queue, executor, stats, reporter)
    finally:
        reporter.log_info(final_message)
        reporter.log_info(stats.format_summary())
        stats.save_log()
    return stats.are_all_complete


def _drain_queue(queue: JobQueue, executor: Executor, stats: RunStats, reporter: ProgressReporter) -> None:
    """Submit the jobs of `queue` and handle their updates until none is left, waiting for those that are locked."""
    has_reported_waiting = False
    while queue or executor.active_job_count:
        executor.submit_jobs(queue.claim_jobs(executor.free_slot_count))
        if executor.active_job_count or not executor.free_slot_count:  # a cluster has no slot until an actor starts
            _handle_updates(queue, executor, stats, reporter)
        elif queue:
            if not has_reported_waiting:
                reporter.log_info(f"Waiting for another run, which is writing {len(queue)} of these tables")
                has_reported_waiting = True
            time.sleep(POLL_INTERVAL_S)
        stats.save_log(only_if_due=True)


def _handle_updates(queue: JobQueue, executor: Executor, stats: RunStats, reporter: ProgressReporter) -> None:
    """Poll `executor` once, show the progress, and commit the table of each input that has finished."""
    for job, update in executor.poll_updates():
        if isinstance(update, JobProgress):
            reporter.update_job(*queue.record_progress(job, update))
            continue
        finished_input = queue.record_result(job, update)
        if finished_input:
            input_job, outcome = finished_input
            # The next job is submitted first, so that no core is idle while the table is synced and hashed.
            executor.submit_jobs(queue.claim_jobs(executor.free_slot_count))
            stats.record_executed_job(input_job, queue.commit_job(input_job, outcome))


def _prepare_state_directory(output_directory: Path) -> None:
    """Create the state directory and remove its stale files. Raise UsageError if it can't be created."""
    state_directory = output_directory / STATE_DIRECTORY
    try:
        state_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise_if_disk_full(output_directory, error)
        raise UsageError(f"{output_directory}: can't create the state directory ({error.strerror})") from error
    remove_stale_files(state_directory)


def get_input_size_bytes(source: Path) -> int:
    """Return the size of the file or the image sequence at `source`, or 0 if it is unreadable."""
    try:
        return sum(path.stat().st_size for path in list_source_files(source))
    except OSError:
        return 0  # its job reports the error
