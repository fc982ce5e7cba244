"""The updates that a worker sends about a job, and converting an exception into a failed outcome."""

import errno
from pathlib import Path
from typing import NamedTuple

from facetrail.core.errors import FacetrailError
from facetrail.core.memory import is_out_of_memory
from facetrail.core.types import Segment
from facetrail.runner.jobs import Job
from facetrail.tables.manifest import JobResult

OUT_OF_MEMORY_ADVICE = "try fewer --workers"


class JobProgress(NamedTuple):
    """The progress of a job. It also serves as the heartbeat that shows that the job has not stalled."""

    frame_count: int  # of the frames that have rows so far
    fraction: float  # of the job, from 0 to 1


class SegmentPlan(NamedTuple):
    """The result of a job whose video is long: it has computed no rows, and these segments need jobs of their own."""

    segments: list[Segment]


type JobUpdate = JobProgress | SegmentPlan | JobResult


class DiskFullError(FacetrailError):
    """Ends the run, because every remaining job would also fail, after completing its inference."""


def raise_if_disk_full(output_directory: Path, error: Exception) -> None:
    """Raise DiskFullError, which names `output_directory`, if `error` reports a full disk or an exceeded quota."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "Committed tables are unaffected: free disk space, and run the same command to resume"
        raise DiskFullError(f"{output_directory}: {error.strerror}. {advice}") from error


def make_failure_outcome(job: Job, error: Exception) -> JobResult:
    """Return the outcome of `job` after `error`, with a one-line message. Raise DiskFullError if the disk is full."""
    raise_if_disk_full(job.output_directory, error)
    if is_out_of_memory(error):
        return JobResult(failure=f"{job.source}: ran out of memory; {OUT_OF_MEMORY_ADVICE}")
    if isinstance(error, FacetrailError):
        return JobResult(failure=str(error))
    if isinstance(error, OSError) and error.strerror:
        filename = error.filename2 or error.filename
        if filename in (None, str(job.source)):
            return JobResult(failure=f"{job.source}: {error.strerror}")
        return JobResult(failure=f"{job.source}: {filename}: {error.strerror}")
    return JobResult(failure=f"{job.source}: {format_error_line(error)}")


def format_error_line(error: Exception) -> str:
    """Return the type and the message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
