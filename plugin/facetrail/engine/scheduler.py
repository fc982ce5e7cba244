"""Batching the requests of all open videos. This is the only code that waits for the device.

A task is a generator that yields a list of requests and is sent the list of their results. In one device round trip,
the scheduler starts the batches of all pending requests, fetches their outputs and resumes the tasks.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from facetrail.core.requests import BatchOperation, Request, Task
from facetrail.model.backend import Backend
from facetrail_kernels.frames import FrameBatch

# Limits the polling rate while every task waits for its decoder.
IDLE_SLEEP_S = 0.001

# Receives a task's return value, or the exception that the task raised.
type CompletionCallback = Callable[[Any], None]


def _concatenate_chunks(chunks: Sequence[Any]) -> Any:
    """Concatenate arrays, or batches of frames, along their first axis. A single chunk is not copied."""
    if len(chunks) == 1:
        return chunks[0]
    if isinstance(chunks[0], FrameBatch):
        return FrameBatch.concatenate(chunks)
    return np.concatenate(chunks)


class _ScheduledTask:
    """A task and the requests that it waits for. Without `on_complete`, `resume` propagates the task's exception."""

    def __init__(self, task: Task[Any], on_complete: CompletionCallback | None = None) -> None:
        self.task = task
        self.requests: list[Request] = []
        self.is_complete = False
        self._on_complete = on_complete

    def resume(self, response: Any) -> None:
        """Run the task until it yields its next requests or ends.

        `response` is None to start the task, the list of its requests' results, or an exception to raise inside it.
        """
        try:
            if isinstance(response, Exception):
                self.requests = self.task.throw(response)
            else:
                self.requests = self.task.send(response)
        except StopIteration as stop_iteration:
            self.is_complete = True
            if self._on_complete:
                self._on_complete(stop_iteration.value)
        except Exception as error:
            self.is_complete = True
            if not self._on_complete:
                raise
            self._on_complete(error)
        finally:
            del response  # an exception's traceback refers to this frame, and the cycle would keep video frames alive


class Scheduler:
    """Runs tasks on the device of `backend`: many through `add_task` and `run_step`, or one through `stream_results`.

    It is not thread-safe. On a CPU, `thread_count` threads share the batches of a round trip, which changes no result.
    """

    def __init__(self, backend: Backend, thread_count: int = 1) -> None:
        self.thread_count = thread_count
        self._backend = backend
        self._tasks: list[_ScheduledTask] = []
        self._was_idle = False
        self._thread_pool: ThreadPoolExecutor | None = None
        self._thread_pool_size = 0

    def __len__(self) -> int:
        """Return the number of tasks from `add_task` that have not ended."""
        return len(self._tasks)

    def close(self) -> None:
        """Cancel the tasks from `add_task` and stop the batch threads. The scheduler remains usable."""
        while self._tasks:
            self._tasks.pop().task.close()
        self._shut_down_thread_pool()

    def add_task(self, task: Task[Any], on_complete: CompletionCallback) -> None:
        """Run `task` up to its first requests. `on_complete` will receive its return value or its exception."""
        scheduled_task = _ScheduledTask(task, on_complete)
        scheduled_task.resume(None)
        if not scheduled_task.is_complete:
            self._tasks.append(scheduled_task)

    def run_step(self) -> None:
        """Run one round trip for all tasks from `add_task`. Sleep first if this step and the last have no request."""
        is_idle = not any(task.requests for task in self._tasks)
        if is_idle and self._was_idle:
            time.sleep(IDLE_SLEEP_S)
        self._was_idle = is_idle
        try:
            self._run_round_trip(self._tasks)
        finally:
            self._tasks = [task for task in self._tasks if not task.is_complete]

    def run_task[Result](self, task: Task[Result]) -> Result:
        """Run `task` alone to its end, and return its return value or raise its exception."""

        def emit_return_value(emit: Callable[[Result], None]) -> Task[None]:
            emit((yield from task))

        [result] = self.stream_results(emit_return_value)
        return result

    def stream_results[Result](self, make_task: Callable[[Callable[[Result], None]], Task[Any]]) -> Generator[Result]:
        """Run the task `make_task(emit)` alone, and yield each value that it passes to `emit`.

        The values are yielded between round trips. The task's exception propagates, and the scheduler ends up closed.
        """
        emitted_results: list[Result] = []
        with closing(self), closing(make_task(emitted_results.append)) as task:
            scheduled_task = _ScheduledTask(task)
            scheduled_task.resume(None)
            while not scheduled_task.is_complete:
                yield from emitted_results
                emitted_results.clear()
                self._run_round_trip([scheduled_task])
        yield from emitted_results

    def _run_round_trip(self, tasks: Sequence[_ScheduledTask]) -> None:
        """Execute the pending requests of `tasks` together, and resume each task with its own results.

        If the execution fails, each task is retried alone, so that only the task that causes the error receives it.
        """
        try:
            results = iter(self.execute_requests([request for task in tasks for request in task.requests]))
        except Exception as error:
            if len(tasks) == 1:
                tasks[0].resume(error)
                return
        else:
            for task in tasks:
                task.resume(list(islice(results, len(task.requests))))
            return
        for task in tasks:  # outside the handler, whose traceback holds the memory of the failed batches
            self._run_round_trip([task])

    def execute_requests(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Execute `requests` in one round trip. Return an array [N, ...] for each request of N items, in order."""
        if not requests:
            return []
        request_columns = defaultdict(list)
        for operation, columns in requests:
            request_columns[operation].append(columns)
        inputs = {
            operation: [_concatenate_chunks(chunks) for chunks in zip(*column_tuples, strict=True)]
            for operation, column_tuples in request_columns.items()
        }
        with self._backend.device_round_trip():
            outputs = self._compute_outputs(inputs)
        remaining_results = {
            operation: operation.postprocess_batch(*columns, *outputs[operation])
            for operation, columns in inputs.items()
        }
        results = []
        for operation, columns in requests:
            item_count = len(columns[0])
            results.append(remaining_results[operation][:item_count])
            remaining_results[operation] = remaining_results[operation][item_count:]
        return results

    def _compute_outputs(self, inputs: dict[BatchOperation, list[Any]]) -> dict[BatchOperation, list[np.ndarray]]:
        """Run each operation on its input columns, in batches, and return its output arrays [N, ...] on the host.

        All batches are started before any output is fetched.
        """
        device = self._backend.device
        operations = []
        batches = []
        for operation, columns in inputs.items():
            for start_index in range(0, len(columns[0]), operation.batch_size):
                operations.append(operation)
                batches.append([column[start_index : start_index + operation.batch_size] for column in columns])
        uses_threads = self.thread_count > 1 and len(batches) > 1 and not device.is_cuda
        map_batches = self._get_thread_pool().map if uses_threads else map
        started_batches = map_batches(self._start_batch, operations, batches)
        batch_outputs = defaultdict[BatchOperation, list[Sequence[Any]]](list)
        for operation, outputs in zip(operations, started_batches, strict=True):
            batch_outputs[operation] += outputs
        return {
            operation: [device.to_host(_concatenate_chunks(chunks)) for chunks in zip(*outputs, strict=True)]
            for operation, outputs in batch_outputs.items()
        }

    def _start_batch(
        self, operation: BatchOperation, columns: list[Any], is_retry: bool = False
    ) -> list[Sequence[Any]]:
        """Start `operation` on `columns`, and return its device outputs for each sub-batch: normally there is one.

        On MemoryError, free the libraries' caches and retry. If that fails too, halve the batch, and lower
        `operation.batch_size` permanently. MemoryError propagates if the retry of a single item fails.
        """
        item_count = len(columns[0])
        try:
            return [operation.launch_batch(*columns)]
        except MemoryError:
            if is_retry and item_count == 1:
                raise
        self._backend.free_memory()
        if not is_retry:
            return self._start_batch(operation, columns, is_retry=True)
        half_batch_size = math.ceil(item_count / 2)
        operation.batch_size = half_batch_size
        outputs = []
        for item_slice in (slice(half_batch_size), slice(half_batch_size, None)):
            outputs += self._start_batch(operation, [column[item_slice] for column in columns], is_retry=True)
        return outputs

    def _get_thread_pool(self) -> ThreadPoolExecutor:
        """Return a pool of `thread_count` threads, which replaces an earlier pool of another size."""
        if self._thread_pool is None or self._thread_pool_size != self.thread_count:
            self._shut_down_thread_pool()
            self._thread_pool = ThreadPoolExecutor(self.thread_count, "facetrail-batch")
            self._thread_pool_size = self.thread_count
        return self._thread_pool

    def _shut_down_thread_pool(self) -> None:
        if self._thread_pool is not None:
            self._thread_pool.shutdown()
            self._thread_pool = None
