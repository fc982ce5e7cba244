"""The pending jobs of a run. A job is checked only when a worker is free, and its table is locked while it runs."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from filelock import Timeout

from facetrail.core.errors import InputError
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.locks import StateLock, make_lock
from facetrail.runner.outcome import JobProgress, SegmentPlan, make_failure_outcome
from facetrail.runner.resume import commit_outcome, find_reusable_outcome, make_manifest, read_table_manifest
from facetrail.runner.segment_jobs import SegmentJobs, delete_segment_files
from facetrail.tables.manifest import JobResult, Manifest
from facetrail.video.input_version import InputVersion, get_input_version


class _JobClaim(NamedTuple):
    """The acquired lock of a job's table, and the state of its input when the job was claimed."""

    lock: StateLock
    manifest: Manifest
    input_version: InputVersion


class JobQueue:
    """Dispatches `jobs`, and the segment and stitch jobs of long videos, and commits their tables.

    `on_skip` receives each job that needs no worker, with its outcome: it is up to date, refused or unreadable.
    """

    def __init__(
        self, jobs: Iterable[Job], settings: RunSettings, overwrite: bool, on_skip: Callable[[Job, JobResult], None]
    ) -> None:
        self._settings = settings
        self._overwrite = overwrite
        self._on_skip = on_skip
        self._unclaimed_jobs = deque(jobs)
        self._claims: dict[Job, _JobClaim] = {}
        self._segment_jobs = SegmentJobs()

    def __len__(self) -> int:
        """Return the number of jobs that `claim_jobs` has not yet returned or skipped."""
        return len(self._unclaimed_jobs) + len(self._segment_jobs.ready_jobs)

    def claim_jobs(self, max_job_count: int) -> list[Job]:
        """Return up to `max_job_count` jobs for workers, with their tables locked. Segment and stitch jobs come first.

        A job that another run has locked goes to the end of the queue, in case that run dies.
        """
        ready_jobs = self._segment_jobs.ready_jobs
        claimed_jobs = [ready_jobs.popleft() for _ in range(min(max_job_count, len(ready_jobs)))]
        for _ in range(len(self._unclaimed_jobs)):
            if len(claimed_jobs) == max_job_count:
                break
            job = self._unclaimed_jobs.popleft()
            try:
                outcome = self._claim_job(job)
            except Timeout:
                self._unclaimed_jobs.append(job)
                continue
            except (InputError, OSError) as error:
                outcome = make_failure_outcome(job, error)
            if outcome is None:
                claimed_jobs.append(replace(job, input_version=self._claims[job].input_version.make_portable()))
            else:
                self._release_job(job)
                self._on_skip(job, outcome)
        return claimed_jobs

    def record_progress(self, job: Job, progress: JobProgress) -> tuple[Job, JobProgress]:
        """Record the `progress` of a job of any type, and return its input's job and that input's total progress."""
        return self._segment_jobs.record_progress(job, progress)

    def record_result(self, job: Job, result: JobResult | SegmentPlan) -> tuple[Job, JobResult] | None:
        """Record a worker's `result` for a job of any type.

        Return its input's job and outcome, to be passed to `commit_job`, or None if the input has more jobs to run.
        """
        if isinstance(result, SegmentPlan):
            try:
                self._segment_jobs.split_job(job, self._claims[job].manifest, result.segments)
                return None
            except OSError as error:
                result = make_failure_outcome(job, error)
        return self._segment_jobs.record_outcome(job, result)

    def commit_job(self, job: Job, outcome: JobResult) -> JobResult:
        """Commit the table and the manifest of `job`, release its lock, and return `outcome`.

        Return a failure instead if the input has changed or the commit fails. On success, the job's segment files are
        deleted. Raises DiskFullError if the disk is full.
        """
        claim = self._claims[job]
        try:
            if not outcome.failure:
                claim.input_version.check_for_appended_data()
            commit_outcome(job, claim.manifest, outcome, overwrite=self._overwrite)
        except (InputError, OSError) as error:
            outcome = make_failure_outcome(job, error)
        if not outcome.failure:
            delete_segment_files(job)
        self._release_job(job)
        return outcome

    def close(self) -> None:
        """Unlock all claimed jobs, and delete their partial files and those of their segment jobs."""
        for job in list(self._claims):
            glob_path = job.get_state_path(".*.partial")
            for path in glob_path.parent.glob(glob_path.name):
                with suppress(OSError):
                    path.unlink()
            self._release_job(job)

    def _claim_job(self, job: Job) -> JobResult | None:
        """Lock the table of `job` and return None if the job must run, or else return the outcome that replaces it.

        That outcome is the stored one of an up-to-date table, or a RefusedRerun; the caller then releases any lock.
        With `overwrite`, the job's segment files are deleted. Raises Timeout if another run holds the lock, and
        InputError if the input is invalid or the existing table must not be replaced.
        """
        manifest = make_manifest(job, self._settings)
        if not self._overwrite:
            old_manifest = read_table_manifest(job)
            if old_manifest and old_manifest.is_up_to_date(manifest) and old_manifest.source == manifest.source:
                return old_manifest.outcome  # nothing is written, so no lock is needed
        input_version = get_input_version(job.source)
        lock = make_lock(job.partial_path)
        lock.acquire(blocking=False)
        self._claims[job] = _JobClaim(lock, manifest, input_version)
        if self._overwrite:
            delete_segment_files(job)
            return None
        return find_reusable_outcome(job, manifest)

    def _release_job(self, job: Job) -> None:
        """If `job` is claimed, delete its partial file and release its lock."""
        if job in self._claims:
            with suppress(OSError):
                os.unlink(job.partial_path)
            self._claims.pop(job).lock.release()
