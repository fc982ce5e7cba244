"""The segment and stitch jobs of long videos. Segment files outlive a killed run, and the next run reuses them."""

import hashlib
import json
import os
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from facetrail.core.types import Segment
from facetrail.runner.jobs import Job, SegmentJob, StitchJob
from facetrail.runner.outcome import JobProgress, make_failure_outcome
from facetrail.tables.manifest import JobResult, Manifest

# Is hashed into the names of segment files, so that files of another format are not reused.
SEGMENT_FILE_VERSION = 2
SEGMENT_DIRECTORY_SUFFIX = ".parts"


@dataclass
class _SplitJob:
    """The state of an input's job that was split into segment jobs."""

    job: Job
    segment_files: dict[Segment, Path]
    progress_by_segment: dict[Segment, JobProgress]
    unfinished_segment_count: int
    failure: JobResult | None = None


def delete_segment_files(job: Job) -> None:
    """Delete the directory of the segment files of `job`, ignoring errors."""
    shutil.rmtree(job.get_state_path(SEGMENT_DIRECTORY_SUFFIX), ignore_errors=True)


def _prepare_segment_files(job: Job, manifest: Manifest, segments: list[Segment]) -> dict[Segment, Path]:
    """Create the segment directory of `job`, and return the path of the file of each of `segments`.

    The file names contain a hash of `manifest`. All other files in the directory are stale, and are deleted.
    """
    fingerprint = json.dumps([SEGMENT_FILE_VERSION, asdict(replace(manifest, source=""))])
    manifest_hash = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
    segment_directory = job.get_state_path(SEGMENT_DIRECTORY_SUFFIX)
    segment_files = {
        segment: segment_directory / f"{manifest_hash}_{segment.start_s:g}_{segment.end_s:g}.part"
        for segment in segments
    }
    segment_directory.mkdir(exist_ok=True)
    for stale_path in set(segment_directory.iterdir()) - set(segment_files.values()):
        stale_path.unlink()
    return segment_files


class SegmentJobs:
    """Creates the jobs of long videos, and combines their progress and outcomes. The caller holds each table's lock."""

    def __init__(self) -> None:
        self.ready_jobs = deque[Job]()  # the segment and stitch jobs that have not been claimed
        self._splits_by_table: dict[Path, _SplitJob] = {}

    def split_job(self, job: Job, manifest: Manifest, segments: list[Segment]) -> None:
        """Queue a job for each of `segments` that has no file for `manifest` yet, or the stitch job if all have one."""
        segment_files = _prepare_segment_files(job, manifest, segments)
        missing_segments = [segment for segment in segments if not segment_files[segment].exists()]
        progress_by_segment = dict.fromkeys(segments, JobProgress(frame_count=0, fraction=1.0))
        progress_by_segment |= dict.fromkeys(missing_segments, JobProgress(frame_count=0, fraction=0.0))
        self._splits_by_table[job.table_path] = _SplitJob(
            job, segment_files, progress_by_segment, len(missing_segments)
        )
        if missing_segments:
            self.ready_jobs.extend(SegmentJob.from_job(job, segment) for segment in missing_segments)
        else:
            self.ready_jobs.append(StitchJob.from_job(job, segment_files))

    def record_progress(self, job: Job, progress: JobProgress) -> tuple[Job, JobProgress]:
        """Record the `progress` of a job of any type, and return its input's job and that input's total progress."""
        split_state = self._splits_by_table.get(job.table_path)
        if split_state is None:
            return job, progress
        if isinstance(job, SegmentJob):
            split_state.progress_by_segment[job.segment] = progress
        frame_counts, fractions = zip(*split_state.progress_by_segment.values(), strict=True)
        return split_state.job, JobProgress(sum(frame_counts), sum(fractions) / len(fractions))

    def record_outcome(self, job: Job, outcome: JobResult) -> tuple[Job, JobResult] | None:
        """Record the `outcome` of a job of any type. Return its input's job and outcome, or None if jobs remain."""
        if isinstance(job, SegmentJob):
            return self._record_segment_outcome(job, outcome)
        if isinstance(job, StitchJob):
            return self._splits_by_table.pop(job.table_path).job, outcome
        return job, outcome

    def _record_segment_outcome(self, job: SegmentJob, outcome: JobResult) -> tuple[Job, JobResult] | None:
        """Store the segment's file or, if it failed, cancel the input's queued segments.

        After the last segment, return the input's job and the failure if there was one, or else queue the stitch job.
        """
        split_state = self._splits_by_table[job.table_path]
        if not outcome.failure:
            try:
                with job.partial_path.open("r+b") as file:
                    os.fsync(file.fileno())
                job.partial_path.replace(split_state.segment_files[job.segment])
            except OSError as error:
                outcome = make_failure_outcome(job, error)
        split_state.unfinished_segment_count -= 1
        if outcome.failure:
            with suppress(OSError):
                job.partial_path.unlink()
            other_jobs = deque(ready_job for ready_job in self.ready_jobs if ready_job.table_path != job.table_path)
            split_state.unfinished_segment_count -= len(self.ready_jobs) - len(other_jobs)
            split_state.failure = outcome
            self.ready_jobs = other_jobs
        if split_state.unfinished_segment_count:
            return None
        if split_state.failure:
            del self._splits_by_table[job.table_path]
            return split_state.job, split_state.failure
        self.ready_jobs.appendleft(StitchJob.from_job(split_state.job, split_state.segment_files))
        return None
