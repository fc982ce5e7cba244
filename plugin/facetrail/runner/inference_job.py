"""Running one job of any type. This module loads the inference libraries, so the parent of workers never imports it."""

from collections.abc import Callable
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

from facetrail.core.options import Options
from facetrail.core.requests import Task
from facetrail.core.types import Rows
from facetrail.engine.measurement import Measurement
from facetrail.engine.row_stream import coalesce_batches, read_row_batches, write_rows
from facetrail.engine.scheduler import Scheduler
from facetrail.engine.tracer import Tracer
from facetrail.runner.jobs import Job, SegmentJob, StitchJob
from facetrail.runner.outcome import JobProgress, SegmentPlan
from facetrail.tables.manifest import JobResult
from facetrail.tables.writers import WRITERS

# Limits the memory for a job's rows until its table is written. More rows are spooled to the disk.
MAX_SPOOL_MEMORY_BYTES = 4 << 20


def run_inference_job(
    tracer: Tracer, scheduler: Scheduler, options: Options, job: Job, on_progress: Callable[[JobProgress], None]
) -> Task[JobResult | SegmentPlan]:
    """Write the table of `job`, or the segment file of a `SegmentJob`, to its partial path, and return the outcome.

    For a long video, a base `Job` writes nothing and returns a `SegmentPlan`. `tracer.threads` is set to the thread
    count of `scheduler`.
    """
    latest_progress = JobProgress(frame_count=0, fraction=0.0)

    def report_progress(frame_count: int, fraction: float) -> None:
        nonlocal latest_progress
        latest_progress = JobProgress(frame_count, fraction)
        on_progress(latest_progress)

    def send_heartbeat(rows: Rows) -> Rows:
        """Resend the latest progress, so that writing a long table does not time out, and return `rows`."""
        on_progress(latest_progress)
        return rows

    tracer.threads = scheduler.thread_count
    measurement = tracer.video(job.source, options, name=job.video_name, boxes=job.boxes, on_progress=report_progress)
    if isinstance(job, SegmentJob):
        with job.partial_path.open("wb") as file:
            yield from measurement.write_segment_file(job.segment, file, job.input_version)
        return JobResult()
    spool: Any
    with SpooledTemporaryFile(MAX_SPOOL_MEMORY_BYTES, dir=str(job.partial_path.parent)) as spool:
        spool_rows = partial(write_rows, spool)
        if isinstance(job, StitchJob):
            yield from measurement.stitch_segment_files(spool_rows, job.segment_files, job.input_version)
        else:
            segments = yield from measurement.process_or_split_video(spool_rows, job.input_version)
            if segments:
                return SegmentPlan(segments)
        spool.seek(0)
        row_batches = map(send_heartbeat, coalesce_batches(read_row_batches(spool, tracer.model.scheme.landmark_count)))
        with job.partial_path.open("wb") as file:
            WRITERS[job.table_format](file, measurement.convert_to_arrow(row_batches), lambda: measurement.metadata)
    return make_outcome(job, measurement)


def make_outcome(job: Job, measurement: Measurement) -> JobResult:
    """Return the outcome of a finished `measurement`, with its metadata if the job's table format can't store that."""
    metadata = measurement.metadata
    return JobResult(
        frames=measurement.frame_count,
        faces=measurement.face_count,
        damage=metadata["damage"],
        decoder=metadata["decoder"],
        remark=measurement.box_warning,
        metadata=None if job.table_format.has_embedded_metadata else metadata,
    )
