"""Benchmarking a set of videos: the complete run, decoding alone, each pipeline step, and batching."""

import copy
import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from facetrail.core.devices import get_usable_core_count, parse_gpu_index
from facetrail.core.errors import InputError, UsageError
from facetrail.core.requests import BatchOperation, Request, Task
from facetrail.core.types import NO_FACE, Frame, Rows
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.row_stream import coalesce_batches, read_row_batches, write_rows
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import GPU_BATCH_PX, Backend
from facetrail.model.loading import load_backend
from facetrail.runner.inputs import InputFiles
from facetrail.runner.jobs import Job, RunSettings, plan_jobs
from facetrail.runner.pool import MAX_JOBS_PER_GPU_WORKER, create_local_pool
from facetrail.runner.progress import ProgressReporter
from facetrail.runner.run import run_jobs
from facetrail.tables.schema import convert_to_batch
from facetrail.tables.writers import write_parquet
from facetrail.video.reader import VideoReader, open_video
from facetrail_kernels.device import Device

STEP_NAMES = ("decode", "detect", "crop", "network", "peaks", "pose", "trees", "follower", "write", "other")
# The frames that are decoded in one timed block. It limits the timer's own overhead, which would count as "other".
DECODE_BLOCK_FRAME_COUNT = 16
SIMD_EXTENSIONS = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8"}


class StepTimer:
    """Accumulates the time of named steps: this thread's CPU time or, on a GPU, the wall time until they finish."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._get_time_s = time.perf_counter if device.is_cuda else time.thread_time
        self._durations_s = defaultdict[str, float](float)
        self._is_in_step = False

    @contextmanager
    def time_step(self, step_name: str) -> Iterator[None]:
        """Add the duration of the block to `step_name`. A nested step counts toward the outermost one."""
        if self._is_in_step:
            yield
            return
        self._is_in_step = True
        start_time_s = self._get_time_s()
        yield
        self._device.synchronize()
        self._durations_s[step_name] += self._get_time_s() - start_time_s
        self._is_in_step = False

    @contextmanager
    def record_durations(self) -> Iterator[dict[str, float]]:
        """Yield a dict that has, after the block, the seconds of each step in it, and the remainder as "other"."""
        self._durations_s.clear()
        start_time_s = self._get_time_s()
        yield self._durations_s
        self._durations_s["other"] = self._get_time_s() - start_time_s - sum(self._durations_s.values())


class BatchingStats(NamedTuple):
    """How well the requests of concurrent videos are batched."""

    round_trips_per_1000_frames: float
    host_ms_per_frame: float  # outside all named steps
    batch_sizes: dict[str, list[int]]  # of every batch, by the name of its operation


@dataclass
class Timings:
    """The results of a benchmark. Each duration covers all inputs."""

    frame_count: int
    face_count: int
    run_duration_s: float
    decoding_duration_s: float
    step_durations_s: dict[str, float]
    decoders: list[str]
    batching: BatchingStats


class _TimedPipeline:
    """A single-threaded pipeline whose steps are timed. `batch_px` overrides the backend's batch size in pixels."""

    def __init__(self, settings: RunSettings, batch_px: int | None = None) -> None:
        backend = load_backend(settings.model, settings.device, 1)
        self.timer = StepTimer(backend.device)
        timed_device = copy.copy(backend.device)
        timed_device.profile_step = self.timer.time_step
        self.backend = backend._replace(device=timed_device, batch_px=batch_px or backend.batch_px)
        self._pipeline = Pipeline(settings.model, self.backend)
        self._options = settings.options

    def process_video(self, source: Path, emit: Callable[[Rows], None]) -> Task[None]:
        """Pass the rows of `source` to `emit`. Opening and closing the video count as decoding."""
        with ExitStack() as stack:
            with self.timer.time_step("decode"):
                reader = stack.enter_context(open_video(source, device=self.backend.device))
            options = self._options.copy_without_tracking() if reader.info.is_image else self._options
            yield from self._pipeline.process_frames(
                self._iter_frames(reader), reader.info.pixel_aspect, options, None, emit
            )
            with self.timer.time_step("decode"):
                stack.close()

    def _iter_frames(self, reader: VideoReader) -> Iterator[Frame]:
        """Yield the frames of `reader`, which are decoded in timed blocks."""
        remaining_frames = iter(reader)
        while True:
            with self.timer.time_step("decode"):
                frames = list(islice(remaining_frames, DECODE_BLOCK_FRAME_COUNT))
            if not frames:
                return
            yield from frames


class _CountingScheduler(Scheduler):
    """A scheduler that counts its round trips and records the size of each batch."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.round_trip_count = 0
        self.batch_sizes = defaultdict[str, list[int]](list)

    def execute_requests(self, requests: Sequence[Request]) -> list[np.ndarray]:
        if requests:
            self.round_trip_count += 1
        return super().execute_requests(requests)

    def _start_batch(
        self, operation: BatchOperation, columns: list[Any], is_retry: bool = False
    ) -> list[Sequence[Any]]:
        self.batch_sizes[operation.name].append(len(columns[0]))
        return super()._start_batch(operation, columns, is_retry)


def _decode_video(job: Job, thread_count: int, nvdec_gpu_index: int | None) -> str:
    """Decode and discard all frames of the job's input, and return the name of the decoder."""
    with open_video(job.source, threads=thread_count, gpu=nvdec_gpu_index) as reader:
        for _ in reader:
            pass
    return reader.decoder_name


def _time_decoding(jobs: Sequence[Job], settings: RunSettings, devices: Sequence[str]) -> tuple[float, list[str]]:
    """Decode the inputs of `jobs` on all cores. Return the wall time in seconds, and the names of the decoders."""
    start_time_s = time.perf_counter()
    gpu_indices = cycle(parse_gpu_index(device) if settings.nvdec else None for device in devices)
    threads_per_job = max(1, get_usable_core_count() // len(jobs))
    with ThreadPoolExecutor(get_usable_core_count()) as thread_pool:
        decoder_names = set(thread_pool.map(_decode_video, jobs, repeat(threads_per_job), gpu_indices))
    return time.perf_counter() - start_time_s, sorted(decoder_names)


def _write_timed_table(pipeline: _TimedPipeline, job: Job, landmark_count: int, output_path: Path) -> tuple[int, int]:
    """Write the table of `job` to `output_path` as a worker does, and return its frame count and face count."""
    frame_count = 0
    face_count = 0
    with output_path.open("wb") as file, TemporaryFile() as spool:
        for rows in Scheduler(pipeline.backend).stream_results(partial(pipeline.process_video, job.source)):
            frame_count += rows.frame_count
            face_count += int((rows.face_id != NO_FACE).sum())
            write_rows(spool, rows)
        spool.seek(0)
        with pipeline.timer.time_step("write"):
            row_batches = coalesce_batches(read_row_batches(spool, landmark_count))
            write_parquet(file, (convert_to_batch(job.video_name, rows) for rows in row_batches), dict)
    return frame_count, face_count


def _time_steps(jobs: Sequence[Job], settings: RunSettings, output_path: Path) -> tuple[int, int, dict[str, float]]:
    """Run `jobs` sequentially in this thread. Return the frame count, the face count and the seconds of each step.

    Each table overwrites the previous one at `output_path`.
    """
    pipeline = _TimedPipeline(settings)
    landmark_count = settings.model.scheme.landmark_count
    warm_up_job = min(jobs, key=lambda job: job.source.stat().st_size)
    _write_timed_table(pipeline, warm_up_job, landmark_count, output_path)  # loads the kernels
    with pipeline.timer.record_durations() as durations_s:
        counts = [_write_timed_table(pipeline, job, landmark_count, output_path) for job in jobs]
    frame_counts, face_counts = zip(*counts, strict=True)
    return sum(frame_counts), sum(face_counts), durations_s


def measure_batching(sources: Sequence[Path], settings: RunSettings, min_frame_count: int) -> BatchingStats:
    """Return the batching statistics with the batch size and the concurrency of a GPU worker, on any device.

    The `sources` are opened in rotation until `min_frame_count` frames are processed.
    """
    pipeline = _TimedPipeline(settings, GPU_BATCH_PX)
    source_cycle = cycle(sources)
    frame_count = 0

    def count_frames(rows: Rows) -> None:
        nonlocal frame_count
        frame_count += int(rows.frame[-1] - rows.frame[0]) + 1

    def raise_task_error(error: Exception | None) -> None:
        if error:
            raise error

    with closing(_CountingScheduler(pipeline.backend)) as scheduler, pipeline.timer.record_durations() as durations_s:
        while frame_count < min_frame_count:
            while len(scheduler) < MAX_JOBS_PER_GPU_WORKER:
                scheduler.add_task(pipeline.process_video(next(source_cycle), count_frames), raise_task_error)
            scheduler.run_step()
    return BatchingStats(
        round_trips_per_1000_frames=1000 * scheduler.round_trip_count / frame_count,
        host_ms_per_frame=1000 * durations_s["other"] / frame_count,
        batch_sizes=scheduler.batch_sizes,
    )


def run_benchmark(paths: Sequence[Path], settings: RunSettings, devices: Sequence[str]) -> Timings:
    """Benchmark the videos at `paths`, which are files or directories, and return the timings. No table is kept.

    Raises UsageError if the inputs can't be listed, and InputError unless every input gives a complete table.
    """
    inputs = InputFiles(paths)
    if inputs.errors:
        raise UsageError(inputs.errors[0])
    with TemporaryDirectory() as temp_directory:
        jobs = plan_jobs(inputs, Path(temp_directory, "tables"), None)
        decoding_duration_s, decoders = _time_decoding(jobs, settings, devices)
        frame_count, face_count, step_durations_s = _time_steps(jobs, settings, Path(temp_directory, "steps.parquet"))
        batching = measure_batching([job.source for job in jobs], settings, frame_count)
        start_time_s = time.perf_counter()
        if not run_jobs(
            jobs, settings, ProgressReporter(quiet=True), create_local_pool(settings, devices, get_usable_core_count())
        ):
            raise InputError("not every input gave a complete table, so there are no timings")
        run_duration_s = time.perf_counter() - start_time_s
    return Timings(frame_count, face_count, run_duration_s, decoding_duration_s, step_durations_s, decoders, batching)


def describe_hardware(devices: Sequence[str]) -> str:
    """Return one line with the number of usable cores, the CPU model, its SIMD extensions and the GPUs in `devices`."""
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    cpu_names = re.findall(r"model name\s*: (.*)", cpu_info) or [platform.processor() or platform.machine()]
    simd_extensions = sorted(set(cpu_info.split()) & SIMD_EXTENSIONS)
    descriptions = [f"{get_usable_core_count()} cores of {' '.join([cpu_names[0], *simd_extensions])}"]
    if devices[0] != "cpu":
        import torch

        descriptions += map(torch.cuda.get_device_name, devices)
    return ", ".join(descriptions)


def format_timings(timings: Timings) -> str:
    """Return `timings` as a text report: a table of durations and rates, and then the batching statistics."""

    def format_row(label: str, duration_s: float) -> str:
        """Return a table row with `duration_s` and the resulting frames and faces per second."""
        counts = timings.frame_count, timings.face_count
        frame_rate, face_rate = (f"{count / duration_s:.0f}" if duration_s > 0 else "-" for count in counts)
        return f"{label:<16}{duration_s:>9.2f}{frame_rate:>11}{face_rate:>11}"

    decoders = " and ".join(timings.decoders).upper()
    lines = [
        f"{timings.frame_count} frames, {timings.face_count} faces, decoded by {decoders}",
        f"{'':<16}{'seconds':>9}{'frames/s':>11}{'faces/s':>11}",
        format_row("end to end", timings.run_duration_s),
        format_row("decoding alone", timings.decoding_duration_s),
        "per step, in one worker:",
        *(format_row(f"  {name}", timings.step_durations_s.get(name, 0)) for name in STEP_NAMES),
        f"with GPU batch settings and {MAX_JOBS_PER_GPU_WORKER} concurrent videos:",
        f"  {timings.batching.round_trips_per_1000_frames:.1f} device round trips per 1,000 frames",
        f"  {timings.batching.host_ms_per_frame:.3f} ms of host time per frame (the step 'other')",
    ]
    for name in ("detector", "network", "follower"):
        batch_sizes = timings.batching.batch_sizes.get(name)
        if batch_sizes:
            lines.append(f"  {name}: mean batch size {np.mean(batch_sizes):.1f}, maximum {max(batch_sizes)}")
    return "\n".join(lines)
