"""A pool of worker processes, each with its own pipe, so that a crash or a hang fails only one input.

The pools of the standard library fail all their jobs when one process dies.
"""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol

from facetrail.core.devices import get_gpu_memory_bytes, parse_gpu_index
from facetrail.core.errors import FacetrailError
from facetrail.runner import STALL_TIMEOUT_S, limit_library_threads
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.outcome import OUT_OF_MEMORY_ADVICE, JobProgress, JobUpdate
from facetrail.runner.worker import WorkerContext, load_worker_context, run_worker
from facetrail.tables.manifest import JobResult

# Limits the time that one poll waits for updates.
POLL_INTERVAL_S = 0.25
# Limits the default number of workers on a GPU. Each holds a copy of the model, and its Python code takes a core.
MAX_WORKERS_PER_GPU = 3
# Limits the concurrent jobs of one GPU worker, whose faces fill its batches together.
MAX_JOBS_PER_GPU_WORKER = 16
# Limits the concurrent GPU jobs by the cores. It is above 1 because a decoder is idle while its frames are processed.
MAX_GPU_JOBS_PER_CORE = 2
# Limits the concurrent GPU jobs by the GPU's memory.
GPU_BYTES_PER_JOB = 512 << 20
# Limits the wait for a worker's exit. A process that is blocked in a read from an unresponsive disk can't be killed.
EXIT_TIMEOUT_S = 5
# The exit code of a process that was killed by SIGKILL, a signal that Windows does not define.
SIGKILL_EXIT_CODE = -9


class Executor(Protocol):
    """Executes a run's jobs, on this machine or on a cluster."""

    @property
    def active_job_count(self) -> int:
        """The number of submitted jobs that have not ended."""

    @property
    def free_slot_count(self) -> int:
        """The number of further jobs that could start now."""

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        """Start `jobs`, which may be empty."""

    def poll_updates(self) -> Iterator[tuple[Job, JobUpdate]]:
        """Yield the updates that arrive within POLL_INTERVAL_S, each with its job. Raise an error that ends the run."""

    def close(self) -> None:
        """Stop all jobs and release the workers."""


@dataclass(eq=False)
class _WorkerState:
    """The parent's record of one worker process."""

    process: BaseProcess
    connection: Connection
    load_context: Callable[[], WorkerContext]
    jobs: dict[str, Job] = field(default_factory=dict)  # by attempt id
    time_since_update_s: dict[str, float] = field(default_factory=dict)  # by attempt id
    is_isolated: bool = False  # it only retries one of several jobs that shared a worker that died or stalled

    def send_message(self, message: Job | int) -> None:
        """Send a job, or the number of threads for each job, to the process."""
        with suppress(ConnectionError):  # a dead worker is detected when reading
            self.connection.send(message)

    def assign_job(self, job: Job) -> None:
        """Record `job` as active on this worker, and send it to the process."""
        self.jobs[job.attempt_id] = job
        self.send_message(job)


def _describe_exit(exit_code: int) -> str:
    """Return how a process with `exit_code` ended, as the predicate of a sentence. A negative code is a signal."""
    if exit_code == SIGKILL_EXIT_CODE:
        return f"died (killed, as when the system runs out of memory; {OUT_OF_MEMORY_ADVICE})"
    if exit_code < 0:
        return f"died ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"


class WorkerPool:
    """An `Executor` on this machine, for up to `max_concurrency` jobs in up to `max_worker_count` shared processes.

    `context_loaders` has a picklable function for each device, which a new worker calls. A job that sends no update
    for `stall_timeout_s` fails.
    """

    def __init__(
        self,
        context_loaders: Sequence[Callable[[], WorkerContext]],
        stall_timeout_s: float,
        core_count: int,
        max_concurrency: int,
        max_worker_count: int,
    ) -> None:
        self._context_loaders = context_loaders
        self._stall_timeout_s = stall_timeout_s
        self._core_count = core_count
        self._max_concurrency = max_concurrency
        self._max_worker_count = max_worker_count
        self._workers: list[_WorkerState] = []
        self._threads_per_job = 1

    @property
    def active_job_count(self) -> int:
        return sum(len(worker.jobs) for worker in self._workers)

    @property
    def free_slot_count(self) -> int:
        return self._max_concurrency - self.active_job_count

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        """Divide the cores among the active jobs and `jobs`, and send each of `jobs` to a worker.

        Call it after jobs have ended too, even with no new ones, so that the remaining jobs get the free cores.
        """
        job_count = self.active_job_count + len(jobs)
        threads_per_job = max(1, self._core_count // max(1, job_count))
        if threads_per_job != self._threads_per_job:
            self._threads_per_job = threads_per_job
            for worker in self._workers:
                worker.send_message(threads_per_job)
        for job in jobs:
            self._select_worker().assign_job(job)

    def poll_updates(self) -> Iterator[tuple[Job, JobUpdate]]:
        """Yield the updates that arrive within POLL_INTERVAL_S, and the failures of jobs that crashed or stalled."""
        active_workers = [worker for worker in self._workers if worker.jobs]
        start_time_s = time.monotonic()
        ready_connections = wait([worker.connection for worker in active_workers], POLL_INTERVAL_S)
        # Any time beyond the interval is time in which the run was suspended, and its workers with it.
        elapsed_s = min(time.monotonic() - start_time_s, POLL_INTERVAL_S)
        for worker in active_workers:
            worker.time_since_update_s = {
                attempt_id: worker.time_since_update_s.get(attempt_id, 0) + elapsed_s for attempt_id in worker.jobs
            }
            if worker.connection in ready_connections:
                yield from self._receive_update(worker)
            if worker in self._workers and max(worker.time_since_update_s.values()) > self._stall_timeout_s:
                worker.process.kill()
                self._reap_worker(worker)
                reason = f"no progress for {self._stall_timeout_s:g} s (--stall-limit)"
                yield from self._handle_lost_worker(worker, reason)

    def close(self) -> None:
        """Kill all workers and wait for them. A worker has no state that requires a graceful shutdown."""
        for worker in self._workers:
            worker.process.kill()
        for worker in list(self._workers):
            self._reap_worker(worker)

    def _select_worker(self) -> _WorkerState:
        """Return an idle worker, else a new one, else, at `max_worker_count`, the one with the fewest jobs.

        Idle workers that have died are reaped first.
        """
        for worker in list(self._workers):
            if not worker.jobs and not worker.process.is_alive():
                self._reap_worker(worker)  # it died while idle, which must not fail the next job
        shared_workers = [worker for worker in self._workers if not worker.is_isolated]
        if not shared_workers:
            return self._start_worker()
        least_loaded_worker = min(shared_workers, key=lambda worker: len(worker.jobs))
        if least_loaded_worker.jobs and len(shared_workers) < self._max_worker_count:
            return self._start_worker()
        return least_loaded_worker

    def _receive_update(self, worker: _WorkerState) -> Iterator[tuple[Job, JobUpdate]]:
        """Read one message of `worker`, and yield it with its job. Raise it if it is a FacetrailError.

        If the worker has died, reap it and fail or retry its jobs. An isolated worker is killed after its result.
        """
        try:
            attempt_id, message = worker.connection.recv()
        except EOFError, OSError:
            exit_code = self._reap_worker(worker)
            yield from self._handle_lost_worker(worker, f"its worker {_describe_exit(exit_code)}")
            return
        if isinstance(message, FacetrailError):
            raise message
        job = worker.jobs.get(attempt_id)
        if job is None:  # a decoder thread may still report progress after its job has ended
            return
        worker.time_since_update_s[attempt_id] = 0
        if not isinstance(message, JobProgress):
            del worker.jobs[attempt_id]
            if worker.is_isolated:
                worker.process.kill()
                self._reap_worker(worker)
        yield job, message

    def _handle_lost_worker(self, worker: _WorkerState, reason: str) -> Iterator[tuple[Job, JobResult]]:
        """If `worker` had a single job, yield its failure with `reason`.

        If it had several, the cause is unknown, so each is retried in a new isolated worker and nothing is yielded.
        """
        for job in worker.jobs.values():
            if len(worker.jobs) == 1:
                yield job, JobResult(failure=f"{job.source}: {reason}")
            else:
                isolated_worker = self._start_worker()
                isolated_worker.is_isolated = True
                isolated_worker.assign_job(job)

    def _start_worker(self) -> _WorkerState:
        """Start a process on the device that has the fewest workers, add it to the pool and return it."""

        def count_workers(load_context: Callable[[], WorkerContext]) -> int:
            return sum(worker.load_context is load_context for worker in self._workers)

        spawn_context = multiprocessing.get_context("spawn")  # neither CUDA nor threads survive a fork
        parent_connection, child_connection = spawn_context.Pipe()
        load_context = min(self._context_loaders, key=count_workers)
        process = spawn_context.Process(target=run_worker, args=(child_connection, load_context), daemon=True)
        limit_library_threads()
        # The child inherits the ignored signal, so that only the parent handles Ctrl-C.
        sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
        finally:
            signal.signal(signal.SIGINT, sigint_handler)
        child_connection.close()
        worker = _WorkerState(process, parent_connection, load_context)
        self._workers.append(worker)
        worker.send_message(self._threads_per_job)
        return worker

    def _reap_worker(self, worker: _WorkerState) -> int:
        """Remove `worker` from the pool and wait for its exit. Return its exit code, or 0 after EXIT_TIMEOUT_S."""
        self._workers.remove(worker)
        worker.process.join(EXIT_TIMEOUT_S)
        worker.connection.close()
        return worker.process.exitcode or 0


def compute_pool_size(core_count: int, devices: Sequence[str], requested_concurrency: int | None) -> tuple[int, int]:
    """Return the maximum number of concurrent jobs on `devices`, and the number of worker processes for them."""
    if devices[0] == "cpu":
        max_concurrency = requested_concurrency or core_count
        return max_concurrency, max_concurrency
    if requested_concurrency:
        max_concurrency = requested_concurrency
    else:
        gpu_capacity = 0
        for device in devices:
            memory_capacity = get_gpu_memory_bytes(parse_gpu_index(device) or 0) // GPU_BYTES_PER_JOB
            gpu_capacity += min(MAX_JOBS_PER_GPU_WORKER * MAX_WORKERS_PER_GPU, memory_capacity)
        max_concurrency = max(len(devices), min(MAX_GPU_JOBS_PER_CORE * core_count, gpu_capacity))
    return max_concurrency, max(len(devices), math.ceil(max_concurrency / MAX_JOBS_PER_GPU_WORKER))


def create_local_pool(
    settings: RunSettings,
    devices: Sequence[str],
    core_count: int,
    requested_concurrency: int | None = None,
    stall_timeout_s: float = STALL_TIMEOUT_S,
    load_context: Callable[[RunSettings], WorkerContext] = load_worker_context,
) -> WorkerPool:
    """Return a pool for `devices` and `core_count` cores. Each worker calls `load_context` with its own device set."""
    context_loaders = [partial(load_context, replace(settings, device=device)) for device in devices]
    max_concurrency, max_worker_count = compute_pool_size(core_count, devices, requested_concurrency)
    return WorkerPool(context_loaders, stall_timeout_s, core_count, max_concurrency, max_worker_count)
