"""Runs with real worker processes, whose jobs copy their text input to the table instead of running a model.

All paths are relative to the working directory, and the output directory is out/.
"""

import errno
import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from facetrail.core.options import Options
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import Backend
from facetrail.runner.inputs import InputFiles
from facetrail.runner.job_queue import JobQueue
from facetrail.runner.jobs import RunSettings, plan_jobs
from facetrail.runner.outcome import JobProgress
from facetrail.runner.pool import create_local_pool
from facetrail.runner.progress import ProgressReporter
from facetrail.runner.run import run_jobs
from facetrail.runner.worker import WorkerContext
from facetrail.tables.manifest import JobResult
from facetrail_kernels.device import CPU
from support.models import FAKE_MODEL

SETTINGS = RunSettings(FAKE_MODEL, "cpu", Options())
CORE_COUNT = 4


def copy_input(scheduler, job, on_progress):
    """Copy the job's input to its partial path, as a task, and return an outcome of 1 frame and 2 faces.

    If the input's text is one of the commands below, also simulate that behavior or fault.
    """
    text = job.source.read_text()
    job.partial_path.write_text(text)
    on_progress(JobProgress(1, 1.0))
    match text:
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            signal.pause()
        case "slow":
            for _ in range(65):
                time.sleep(0.1)
                on_progress(JobProgress(0, 0.0))
                yield []
        case "wait for all cores":
            while scheduler.thread_count < CORE_COUNT:
                yield []
        case "pid":
            job.partial_path.write_text(str(os.getpid()))
        case "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        case "raise":
            raise ValueError("two\nlines")
    return JobResult(1, 2, damage="cut short" if text == "damaged" else None)


def load_copy_context(settings):
    """Return a worker context whose tasks are `copy_input`."""
    scheduler = Scheduler(Backend(CPU, None, None))
    return WorkerContext(scheduler, partial(copy_input, scheduler))


def fail_to_load_context(settings):
    """Raise as a broken model does. A run that succeeds with this loader has used no worker."""
    raise RuntimeError("bad graph")


def write_text_file(path, text="video"):
    """Write `text` to `path`, and create its parent directories."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def make_jobs(*paths, root=None, boxes=None):
    """Return the jobs for the inputs at `paths`, with their tables in out/."""
    inputs = InputFiles([Path(path) for path in paths], Path(root) if root else None)
    return [replace(job, boxes=boxes) for job in plan_jobs(inputs, Path("out"), None)]


def run_copy_jobs(
    *paths,
    settings=SETTINGS,
    context_loader=load_copy_context,
    max_concurrency=1,
    devices=("cpu",),
    overwrite=False,
    stall_timeout_s=600,
):
    """Run the inputs at `paths` on a worker pool, and return whether every input has a complete table."""
    pool = create_local_pool(settings, devices, CORE_COUNT, max_concurrency, stall_timeout_s, context_loader)
    return run_jobs(make_jobs(*paths), settings, ProgressReporter(quiet=False), pool, overwrite)


def read_table_texts():
    """Return the text of each table in out/, by its file name up to the first dot."""
    return {path.name.split(".")[0]: path.read_text() for path in Path("out").rglob("*.parquet")}


class SteppedRun(JobQueue):
    """A run of the inputs at `paths` in this process, which a test advances one job at a time."""

    def __init__(self, *paths, settings=SETTINGS, boxes=None):
        Path("out/_facetrail").mkdir(parents=True, exist_ok=True)
        self.skipped_outcomes = []
        jobs = make_jobs(*paths, boxes=boxes)
        super().__init__(jobs, settings, False, lambda job, outcome: self.skipped_outcomes.append(outcome))

    def execute_job(self, job):
        """Run and commit the claimed `job`, and return its outcome."""
        context = load_copy_context(SETTINGS)
        return self.commit_job(job, context.scheduler.run_task(context.make_task(job, lambda progress: None)))

    def execute_all_jobs(self):
        """Claim, run and commit each job that is neither locked nor skipped, and return their outcomes."""
        return [self.execute_job(job) for job in self.claim_jobs(len(self))]
