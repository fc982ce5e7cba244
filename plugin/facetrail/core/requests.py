"""The protocol by which inference code requests device operations, so that one scheduler can batch them across videos.

A task is a generator. It yields a list of requests, and is sent the list of their results. It yields an empty list
while it waits for something else, such as a decoder.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(eq=False)
class BatchOperation:
    """A batched device operation. Its arguments are columns with one item per crop, so requests can be concatenated."""

    name: str
    batch_size: int
    # Takes the columns, and returns arrays [N, ...] on the device without synchronizing.
    launch_batch: Callable[..., Sequence[Any]]
    # Takes the columns followed by host copies of those arrays, and returns the result [N, ...].
    postprocess_batch: Callable[..., np.ndarray] = lambda *arrays: arrays[-1]


class Request(NamedTuple):
    """An operation and its arguments."""

    operation: BatchOperation
    columns: tuple[Any, ...]  # arrays or frame batches, all of the same nonzero length


type Task[Result] = Generator[list[Request], list[np.ndarray], Result]


def submit_request(operation: BatchOperation, *columns: Any) -> Task[np.ndarray]:
    """Yield one request to run `operation` on `columns`, and return its result [N, ...]."""
    [result] = yield [Request(operation, columns)]
    return result


def gather_tasks(*tasks: Task[Any]) -> Task[list[Any]]:
    """Run independent `tasks` concurrently, so that they use the same device round trips, and return their results.

    Each step yields the concatenated requests of all unfinished tasks. The results are in the order of `tasks`.
    """
    return_values: list[Any] = [None] * len(tasks)
    # A generator is started by sending it None.
    responses_by_task: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while True:
        requests_by_task = {}
        for task_index, responses in responses_by_task.items():
            try:
                requests_by_task[task_index] = tasks[task_index].send(responses)
            except StopIteration as stop_iteration:
                return_values[task_index] = stop_iteration.value
        if not requests_by_task:
            return return_values
        all_responses = yield [request for requests in requests_by_task.values() for request in requests]
        response_iterator = iter(all_responses)
        responses_by_task = {
            task_index: [next(response_iterator) for _ in requests] for task_index, requests in requests_by_task.items()
        }
