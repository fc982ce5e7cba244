"""The scheduler batches the requests of many tasks, as for a GPU, and isolates their errors."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

from facetrail.core.options import Options
from facetrail.core.requests import BatchOperation, gather_tasks, submit_request
from facetrail.core.types import Rows
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import GPU_BATCH_PX, Backend
from facetrail.model.bundle import find_model
from facetrail.model.loading import load_backend
from facetrail.runner.jobs import RunSettings
from facetrail.tools.bench import measure_batching
from facetrail_kernels.device import CPU
from support.astronaut import compute_pipeline_rows, iter_image_frames, render_astronaut
from support.clips import write_clip

MODEL = find_model("default")
EMPTY_BACKEND = Backend(CPU, None, None)


def run_concurrently(tasks, backend=EMPTY_BACKEND):
    """Run `tasks` on one scheduler, and return the return value or the exception of each."""
    scheduler = Scheduler(backend)
    results_by_task = {}
    for task_index, task in enumerate(tasks):
        scheduler.add_task(task, partial(results_by_task.__setitem__, task_index))
    while scheduler:
        scheduler.run_step()
    return [results_by_task[task_index] for task_index in range(len(tasks))]


def make_multiplication(recorded_batch_sizes, batch_size=256):
    """Return an operation that multiplies by 10, rejects negative values, and appends to `recorded_batch_sizes`."""

    def multiply_batch(values):
        recorded_batch_sizes.append(len(values))
        if (values < 0).any():
            raise ValueError("negative value")
        return [10 * values]

    return BatchOperation("multiplication", batch_size, multiply_batch)


def test_requests_share_batches_and_get_their_own_results():
    batch_sizes = []
    operation = make_multiplication(batch_sizes, batch_size=6)
    gathered_task = gather_tasks(submit_request(operation, np.full(3, 3)), submit_request(operation, np.full(4, 4)))
    single_result, gathered_results = run_concurrently([submit_request(operation, np.full(1, 1)), gathered_task])
    assert batch_sizes == [6, 2]
    assert [result.tolist() for result in (single_result, *gathered_results)] == [[10], [30] * 3, [40] * 4]


def test_an_error_in_a_batch_ends_only_the_task_that_caused_it():
    operation = make_multiplication([])
    first_result, error, last_result = run_concurrently(
        [submit_request(operation, np.array([value])) for value in (1, -1, 2)]
    )
    assert (first_result.tolist(), str(error), last_result.tolist()) == ([10], "negative value", [20])


def test_a_waiting_task_blocks_no_other():
    operation = make_multiplication([])
    products = []

    def wait_for_result():
        while not products:
            yield []

    def multiply_twice():
        intermediate_result = yield from submit_request(operation, np.ones(1))
        products.append((yield from submit_request(operation, intermediate_result)))

    assert run_concurrently([wait_for_result(), multiply_twice()]) == [None, None]
    assert products == [100]


def test_a_stream_yields_results_as_they_are_emitted_and_raises_the_error_of_a_batch():
    batch_sizes = []
    operation = make_multiplication(batch_sizes)

    def emit_products(emit):
        for value in (1, -1):
            emit((yield from submit_request(operation, np.array([value]))))

    product_stream = Scheduler(EMPTY_BACKEND).stream_results(emit_products)
    assert next(product_stream).tolist() == [10]
    assert batch_sizes == [1]
    with pytest.raises(ValueError, match="negative value"):
        next(product_stream)


def test_a_single_task_without_requests_is_not_delayed():
    def yield_no_requests():
        for _ in range(5):
            yield []
        return "done"

    with mock.patch("facetrail.engine.scheduler.time") as time_mock:
        assert Scheduler(EMPTY_BACKEND).run_task(yield_no_requests()) == "done"
    time_mock.sleep.assert_not_called()


@pytest.mark.parametrize(("max_item_count", "expected_batch_size"), [(8, 8), (3, 2), (0, None)])
def test_out_of_memory_frees_the_caches_before_it_halves_the_batch(max_item_count, expected_batch_size):
    free_memory = mock.Mock()

    def start_batch(values):
        if not free_memory.called or len(values) > max_item_count:
            raise MemoryError
        return [values]

    operation = BatchOperation("memory-limited", 8, start_batch)
    [result] = run_concurrently(
        [submit_request(operation, np.arange(8))], EMPTY_BACKEND._replace(free_memory=free_memory)
    )
    if max_item_count:
        assert (result.tolist(), operation.batch_size) == (list(range(8)), expected_batch_size)
    else:
        assert isinstance(result, MemoryError)


def render_oscillating_face(center_x_px, frame_count):
    """Return `frame_count` RGB images of a face that oscillates horizontally around `center_x_px`."""
    return [
        render_astronaut((center_x_px + 12 * np.sin(frame_index / 7), 120))[0] for frame_index in range(frame_count)
    ]


def test_videos_that_share_gpu_sized_batches_get_the_same_rows_as_alone():
    reference_pipeline = Pipeline(MODEL, "cpu")
    shared_pipeline = Pipeline(MODEL, load_backend(MODEL, "cpu")._replace(batch_px=GPU_BATCH_PX))
    videos = [render_oscillating_face(center_x_px, 30) for center_x_px in (110, 160, 210)]
    batches_by_video = [[] for _ in videos]
    tasks = [
        shared_pipeline.process_frames(iter_image_frames(images), 1, Options(), None, batches.append)
        for images, batches in zip(videos, batches_by_video, strict=True)
    ]
    assert run_concurrently(tasks, shared_pipeline.backend) == [None] * 3
    for images, batches in zip(videos, batches_by_video, strict=True):
        differences_px = Rows.join(batches).points_px - compute_pipeline_rows(reference_pipeline, images).points_px
        assert np.abs(differences_px).mean() < 0.1  # rounding can change the branch that a tree takes


def test_sixteen_videos_take_few_round_trips_and_fill_the_batches(tmp_path):
    one_face_images = render_oscillating_face(160, 100)
    second_face_image = render_astronaut()[0]
    black_image = np.zeros_like(second_face_image)
    two_face_images = [
        np.hstack([image, second_face_image if 40 <= frame_index < 70 else black_image])
        for frame_index, image in enumerate(one_face_images)
    ]
    sources = write_clip(tmp_path / "a.mp4", one_face_images), write_clip(tmp_path / "b.mp4", two_face_images)
    stats = measure_batching(sources, RunSettings(MODEL, "cpu", Options()), 1600)
    assert stats.round_trips_per_1000_frames <= 40
    assert np.mean(stats.batch_sizes["network"]) > 5
    assert np.mean(stats.batch_sizes["detector"]) > 5
    assert np.mean(stats.batch_sizes["follower"]) > 50
