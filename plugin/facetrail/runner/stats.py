"""Reporting each input's outcome: on standard error, in the outcome log and in the summary."""

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from facetrail.runner.jobs import Job
from facetrail.runner.outcome import raise_if_disk_full
from facetrail.runner.outcome_log import OutcomeLog
from facetrail.runner.progress import ProgressReporter
from facetrail.tables.manifest import JobResult

SUMMARY_STATUSES = ("done", "skipped", "damaged", "failed")


def format_summary_line(
    status_counts: Mapping[str, int],
    frame_count: int,
    face_count: int,
    elapsed_s: float,
    decoder_counts: Mapping[str, int],
) -> str:
    """Return a run's last line. `status_counts` and `decoder_counts` are numbers of inputs, by status and decoder."""
    status_summary = ", ".join(f"{status_counts.get(status, 0)} {status}" for status in SUMMARY_STATUSES)
    frames_per_s = frame_count / max(elapsed_s, 1e-3)
    line = (
        f"{status_summary}: {frame_count} frames, {face_count} faces in {elapsed_s:.1f} s ({frames_per_s:.0f} frames/s)"
    )
    decoder_summary = ", ".join(
        f"{input_count} by {decoder.upper()}" for decoder, input_count in sorted(decoder_counts.items())
    )
    return f"{line}; decoded {decoder_summary}" if decoder_summary else line


def report_outcome_errors(reporter: ProgressReporter, job: Job, outcome: JobResult) -> None:
    """Print `outcome.failure` or else the corruption in `outcome.damage`, and then any warning in `outcome.remark`."""
    if outcome.failure:
        reporter.log_error(outcome.failure)
    elif outcome.damage:
        reporter.log_error(f"{job.source}: damaged ({outcome.damage}); its table has {outcome.frames} frames")
    if outcome.remark:
        reporter.log_error(f"{job.source}: {outcome.remark}")


class RunStats:
    """Counts the outcomes of a run, and passes them on to `reporter` and to the log of `output_directory`."""

    def __init__(self, output_directory: Path, reporter: ProgressReporter) -> None:
        self._output_directory = output_directory
        self._reporter = reporter
        self._outcome_log = OutcomeLog(output_directory)
        self._status_counts = Counter[str]()
        self._decoder_counts = Counter[str]()
        self._frame_count = 0
        self._face_count = 0
        self._start_time_s = time.monotonic()

    @property
    def are_all_complete(self) -> bool:
        """Whether no input so far has failed or is damaged."""
        return not (self._status_counts["failed"] or self._status_counts["damaged"])

    def record_executed_job(self, job: Job, outcome: JobResult) -> None:
        """Record the `outcome` of an input that a worker processed."""
        self._frame_count += outcome.frames
        self._face_count += outcome.faces or 0
        if not outcome.failure:
            self._decoder_counts[outcome.decoder] += 1
        self._reporter.finish_job(job, outcome.frames)
        self._record_outcome(job, outcome, outcome.status)

    def record_skipped_job(self, job: Job, outcome: JobResult) -> None:
        """Record the `outcome` of an input that needed no worker. Its frames and faces are not counted."""
        self._reporter.skip_job(job)
        self._record_outcome(job, outcome, "skipped" if outcome.status == "done" else outcome.status)

    def save_log(self, *, only_if_due: bool = False) -> None:
        """Save the outcome log. A full disk raises DiskFullError, and any other OSError is only reported."""
        if only_if_due and not self._outcome_log.is_save_due:
            return
        try:
            self._outcome_log.save_rows()
        except OSError as error:
            raise_if_disk_full(self._output_directory, error)
            self._reporter.log_error(f"{self._outcome_log.path}: can't be updated ({error.strerror})")

    def format_summary(self) -> str:
        """Return the summary line of the run so far."""
        elapsed_s = time.monotonic() - self._start_time_s
        return format_summary_line(
            self._status_counts, self._frame_count, self._face_count, elapsed_s, self._decoder_counts
        )

    def _record_outcome(self, job: Job, outcome: JobResult, status: str) -> None:
        """Count the input under `status`, log its `outcome` and print its errors."""
        self._status_counts[status] += 1
        self._outcome_log.add_outcome(job, outcome)
        report_outcome_errors(self._reporter, job, outcome)
