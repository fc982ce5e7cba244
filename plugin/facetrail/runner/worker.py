"""The main loop of a worker process: load the model once, and then run all arriving jobs on one scheduler."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock, Thread
from typing import TYPE_CHECKING

from facetrail.core.errors import DamageWarning, FacetrailError, UsageError
from facetrail.core.processes import init_worker
from facetrail.core.requests import Task
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.outcome import (
    DiskFullError,
    JobProgress,
    JobUpdate,
    SegmentPlan,
    format_error_line,
    make_failure_outcome,
)
from facetrail.tables.manifest import JobResult

if TYPE_CHECKING:
    from facetrail.engine.scheduler import Scheduler

# Limits how often a job's progress is sent to the parent.
MIN_PROGRESS_INTERVAL_S = 0.25

type MessageSender = Callable[[JobUpdate | FacetrailError], None]


@dataclass(frozen=True)
class WorkerContext:
    """A worker's scheduler, and a factory that returns the task for a job and a progress callback."""

    scheduler: Scheduler
    make_task: Callable[[Job, Callable[[JobProgress], None]], Task[JobResult | SegmentPlan]]


def load_worker_context(settings: RunSettings) -> WorkerContext:
    """Import the engine, load the model of `settings` on its device, and return the context for inference jobs."""
    from facetrail.engine.scheduler import Scheduler
    from facetrail.engine.tracer import Tracer
    from facetrail.runner.inference_job import run_inference_job

    warnings.simplefilter("ignore", DamageWarning)  # the outcome reports corruption
    tracer = Tracer(settings.model, settings.device, threads=1, nvdec=settings.nvdec)
    scheduler = Scheduler(tracer.pipeline.backend)
    return WorkerContext(scheduler, partial(run_inference_job, tracer, scheduler, settings.options))


def run_worker(connection: Connection, load_context: Callable[[], WorkerContext]) -> None:
    """Run the jobs that arrive on `connection` until the parent closes it.

    An incoming message is a job, or the number of threads for each job. An outgoing one is an attempt id with an
    update: any number of `JobProgress`, and then the result. A FacetrailError instead of an update ends the run.
    """
    init_worker()
    send_lock = Lock()
    message_queue = SimpleQueue[Job | int | None]()  # None means that the connection is closed

    def send_message(attempt_id: str, message: JobUpdate | FacetrailError) -> None:
        with send_lock, suppress(ConnectionError):
            connection.send((attempt_id, message))

    def receive_messages() -> None:
        """Move incoming messages to `message_queue`, so that the parent never blocks on a busy or hung worker."""
        with suppress(EOFError, ConnectionError):  # the parent has exited
            while True:
                message_queue.put(connection.recv())
        message_queue.put(None)

    Thread(target=receive_messages, daemon=True).start()
    try:
        context = load_context()
    except Exception as error:
        send_message("", UsageError(f"the model can't be loaded: {format_error_line(error)}"))
        while message_queue.get() is not None:  # exiting now would make the parent's next message fail
            pass
        return
    scheduler = context.scheduler
    while True:
        if len(scheduler) and message_queue.empty():
            scheduler.run_step()
            continue
        message = message_queue.get()
        if message is None:
            return
        if isinstance(message, Job):
            send_update = partial(send_message, message.attempt_id)
            task = context.make_task(message, _make_progress_callback(send_update))
            scheduler.add_task(task, partial(_send_result, message, send_update))
        else:
            scheduler.thread_count = message


def _make_progress_callback(send_update: MessageSender) -> Callable[[JobProgress], None]:
    """Return a callback that passes progress to `send_update` at most once in MIN_PROGRESS_INTERVAL_S."""
    next_send_time_s = 0.0

    def send_progress_if_due(progress: JobProgress) -> None:
        nonlocal next_send_time_s
        if time.monotonic() >= next_send_time_s:
            next_send_time_s = time.monotonic() + MIN_PROGRESS_INTERVAL_S
            send_update(progress)

    return send_progress_if_due


def _send_result(job: Job, send_update: MessageSender, result: JobResult | SegmentPlan | Exception) -> None:
    """Send the `result` of `job`. An exception is sent as a failure of that job alone, unless the disk is full."""
    try:
        send_update(make_failure_outcome(job, result) if isinstance(result, Exception) else result)
    except DiskFullError as error:
        send_update(error)
