"""Executing jobs on a Ray cluster. Each actor runs a local worker pool, and the driver keeps the run's state."""

import logging
import math
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from facetrail.core.devices import choose_devices
from facetrail.core.errors import FacetrailError, UsageError
from facetrail.model.bundle import find_model
from facetrail.runner.jobs import Job, RunSettings, make_attempt_id
from facetrail.runner.outcome import JobProgress, JobUpdate, make_failure_outcome
from facetrail.runner.pool import POLL_INTERVAL_S, WorkerPool, create_local_pool
from facetrail.tables.manifest import STATE_DIRECTORY, JobResult

# Limits the cores of an actor without a GPU.
MAX_CORES_PER_CPU_ACTOR = 8
# Limits the attempts of a job whose actors are lost, and the attempts to start an actor in one slot.
MAX_ATTEMPTS = 3
# Limits how often the cluster is queried for new nodes.
NODE_DISCOVERY_INTERVAL_S = 2
# Limits the time without any started actor before a warning is shown.
STARTUP_WARNING_DELAY_S = 30


class ActorSlot(NamedTuple):
    """The resources of one actor: a GPU with its fraction of a node's cores, or a group of cores."""

    node_id: str
    hostname: str
    index_in_node: int
    core_count: int
    gpu_count: int


def compute_actor_slots(nodes: Sequence[dict[str, Any]], device: str) -> list[ActorSlot]:
    """Divide the live `nodes`, as `ray.nodes` returns them, into slots for `device`, which is auto, cpu or cuda.

    A node has a slot for each usable GPU or else, unless `device` is cuda, for each MAX_CORES_PER_CPU_ACTOR cores.
    """
    slots = []
    for node in nodes:
        if not node["Alive"]:
            continue
        node_core_count = int(node["Resources"].get("CPU", 0))
        node_gpu_count = 0 if device == "cpu" else int(node["Resources"].get("GPU", 0))
        if node_gpu_count:
            slot_count = node_gpu_count
        elif device == "cuda":
            continue
        else:
            slot_count = math.ceil(node_core_count / MAX_CORES_PER_CPU_ACTOR)
        for slot_index in range(slot_count):
            slot_core_count = (node_core_count + slot_index) // slot_count
            slot_gpu_count = min(node_gpu_count, 1)
            slots.append(
                ActorSlot(node["NodeID"], node["NodeManagerHostname"], slot_index, slot_core_count, slot_gpu_count)
            )
    return slots


class ActorConfig(NamedTuple):
    """The configuration that all actors of a run share."""

    settings: RunSettings  # its device is auto, cpu or cuda
    model_name: str  # the value of --model, because the path of a bundled model may differ between nodes
    working_directory: Path
    output_directory: Path
    requested_concurrency: int | None
    stall_timeout_s: float


class PoolActor:
    """A Ray actor that owns a worker pool. Its methods return errors, because Ray adds tracebacks to raised ones."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None

    def start_pool(self, config: ActorConfig, slot: ActorSlot) -> tuple[int, str | None] | FacetrailError:
        """Change to the driver's working directory, validate the node, and create the pool for `slot`.

        Return the pool's maximum concurrency and a warning if the GPU is unusable, or else None. Return a
        FacetrailError instead if the output directory, the model or the device is unavailable, or the model's hash
        differs.
        """
        with suppress(OSError):  # absolute paths work without it
            os.chdir(config.working_directory)
        try:
            if not (config.output_directory / STATE_DIRECTORY).is_dir():
                raise UsageError(f"{config.output_directory}: not found; every node needs the storage at the same path")
            model = find_model(config.model_name)
            if model.hash != config.settings.model.hash:
                raise UsageError(
                    f"model {config.model_name} differs from the driver's; install the same facetrail on every node"
                )
            devices, device_warning = choose_devices(config.settings.device if slot.gpu_count else "cpu")
        except FacetrailError as error:
            return error
        settings = replace(config.settings, model=model)
        core_count = max(1, slot.core_count)
        self._pool = create_local_pool(
            settings, devices, core_count, config.requested_concurrency, config.stall_timeout_s
        )
        return self._pool.free_slot_count, device_warning

    def submit_jobs_and_poll_updates(self, jobs: list[Job]) -> list[tuple[str, JobUpdate]] | FacetrailError:
        """Submit `jobs` to the pool that `start_pool` created, and poll it once.

        Return a pair of attempt id and update for each update, or the FacetrailError that ends the run.
        """
        assert self._pool is not None
        try:
            self._pool.submit_jobs(jobs)
            return [(job.attempt_id, update) for job, update in self._pool.poll_updates()]
        except FacetrailError as error:
            return error


@dataclass
class _ActorState:
    """The driver's record of one actor."""

    handle: Any
    pending_reply: Any  # the Ray reference to the result of the one call in progress
    max_concurrency: int = 0  # 0 until the actor has started
    unsent_jobs: list[Job] = field(default_factory=list)
    # The original job by the id of its attempt here. A lost actor may still write to its file, so no id is reused.
    jobs_by_attempt_id: dict[str, Job] = field(default_factory=dict)

    @property
    def has_started(self) -> bool:
        return self.max_concurrency > 0

    @property
    def active_job_count(self) -> int:
        return len(self.jobs_by_attempt_id)

    def kill_actor(self) -> None:
        """Kill the actor, and delete the partial files of its attempts."""
        ray.kill(self.handle)
        for attempt_id, job in self.jobs_by_attempt_id.items():
            with suppress(OSError):
                replace(job, attempt_id=attempt_id).partial_path.unlink()

    def accept_update(self, attempt_id: str, update: JobUpdate) -> tuple[Job, JobUpdate]:
        """Return the original job of `attempt_id` and `update`, or a failure if the attempt's file can't be moved.

        The file of a successful attempt becomes the job's partial file, and that of a failed one is deleted.
        """
        job = self.jobs_by_attempt_id[attempt_id]
        if not isinstance(update, JobProgress):
            del self.jobs_by_attempt_id[attempt_id]
        if isinstance(update, JobResult):
            attempt_path = replace(job, attempt_id=attempt_id).partial_path
            try:
                if update.failure:
                    attempt_path.unlink(missing_ok=True)
                else:
                    attempt_path.replace(job.partial_path)
            except OSError as error:
                update = make_failure_outcome(job, error)
        return job, update


def _connect_to_cluster(address: str) -> None:
    """Connect to the running Ray cluster at `address`. Raise UsageError if that fails or would start a head node."""
    if address == "local":  # a new head node sends a usage report even if usage statistics are disabled
        raise UsageError("--ray local: give a running cluster's address, or omit --ray to use this machine")
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":  # ray.init substitutes it for "auto"
        raise UsageError(
            "--ray auto: RAY_ADDRESS=local would start a Ray head; "
            "unset it, give a running cluster's address, or omit --ray to use this machine"
        )
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, RayError) as error:
        raise UsageError(f"--ray {address}: {' '.join(str(error).split())}") from error
    signal.signal(signal.SIGTERM, sigterm_handler)  # ray.init replaces the handler


class Cluster:
    """An `Executor` on the Ray cluster at `address`. It uses nodes that join later, and retries a lost actor's jobs."""

    def __init__(
        self,
        address: str,
        settings: RunSettings,
        model_name: str,
        output_directory: Path,
        requested_concurrency: int | None,
        stall_timeout_s: float,
        on_warning: Callable[[str], None],
    ) -> None:
        """Connect to the cluster. Raise UsageError if that fails, or no node supports `settings.device`.

        `requested_concurrency` and `stall_timeout_s` apply to the pool of each actor. Actors start in `poll_updates`.
        """
        if settings.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"--device {settings.device}: with --ray, use auto, cpu or cuda")
        self._config = ActorConfig(
            settings, model_name, Path.cwd(), output_directory, requested_concurrency, stall_timeout_s
        )
        self._on_warning = on_warning
        self._next_discovery_time_s = 0.0
        self._startup_warning_time_s = time.monotonic() + STARTUP_WARNING_DELAY_S
        self._actors: dict[ActorSlot, _ActorState] = {}
        self._failed_start_counts = Counter[ActorSlot]()
        self._lost_attempt_counts = Counter[Job]()
        self._pending_jobs = deque[Job]()
        _connect_to_cluster(address)
        self.actor_slots = compute_actor_slots(ray.nodes(), settings.device)  # at the time of connecting
        if not self.actor_slots:
            raise UsageError(f"--ray {address}: no node offers a {'GPU' if settings.device == 'cuda' else 'CPU'}")

    @property
    def active_job_count(self) -> int:
        return len(self._pending_jobs) + sum(actor.active_job_count for actor in self._actors.values())

    @property
    def free_slot_count(self) -> int:
        max_concurrency = sum(actor.max_concurrency for actor in self._actors.values())
        return max(0, max_concurrency - self.active_job_count)

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        """Queue `jobs`, and assign queued jobs to the least loaded actors while any has capacity."""
        self._pending_jobs += jobs
        while self._pending_jobs:
            available_actors = [
                actor for actor in self._actors.values() if actor.active_job_count < actor.max_concurrency
            ]
            if not available_actors:
                return
            actor = min(available_actors, key=lambda actor: actor.active_job_count / actor.max_concurrency)
            job = self._pending_jobs.popleft()
            attempt = replace(job, attempt_id=make_attempt_id())
            actor.unsent_jobs.append(attempt)
            actor.jobs_by_attempt_id[attempt.attempt_id] = job

    def poll_updates(self) -> Iterator[tuple[Job, JobUpdate]]:
        """Yield the updates of the actors that reply within POLL_INTERVAL_S, and send those actors their new jobs.

        It also starts missing actors and requeues the jobs of lost ones. A FacetrailError that an actor returns is
        raised with its hostname.
        """
        self._start_actors()
        pending_replies = [actor.pending_reply for actor in self._actors.values()]
        ray.wait(pending_replies, timeout=POLL_INTERVAL_S)
        ready_replies = set(ray.wait(pending_replies, num_returns=len(pending_replies), timeout=0)[0])
        for slot, actor in list(self._actors.items()):
            if actor.pending_reply not in ready_replies:
                continue
            try:
                reply = ray.get(actor.pending_reply)
            except RayError as error:
                yield from self._handle_lost_actor(slot, str(error).strip().splitlines()[-1])
                continue
            if isinstance(reply, FacetrailError):
                raise type(reply)(f"{slot.hostname}: {reply}")
            if actor.has_started:
                for attempt_id, update in reply:
                    yield actor.accept_update(attempt_id, update)
            else:
                actor.max_concurrency, device_warning = reply
                self._startup_warning_time_s = math.inf
                if device_warning:
                    self._on_warning(f"{slot.hostname}: {device_warning}")
            actor.pending_reply = actor.handle.submit_jobs_and_poll_updates.remote(actor.unsent_jobs)
            actor.unsent_jobs = []

    def close(self) -> None:
        """Kill all actors and disconnect from the cluster."""
        for actor in self._actors.values():
            actor.kill_actor()
        ray.shutdown()

    def _start_actors(self) -> None:
        """Start an actor in each slot that has none, if discovery is due. Raise FacetrailError if no actor is left."""
        if self._actors and time.monotonic() < self._next_discovery_time_s:
            return
        self._next_discovery_time_s = time.monotonic() + NODE_DISCOVERY_INTERVAL_S
        if time.monotonic() > self._startup_warning_time_s:
            self._on_warning("Waiting for the cluster, whose cores or GPUs are in use")
            self._startup_warning_time_s = math.inf
        for slot in compute_actor_slots(ray.nodes(), self._config.settings.device):
            if slot not in self._actors and self._failed_start_counts[slot] < MAX_ATTEMPTS:
                node_affinity = NodeAffinitySchedulingStrategy(slot.node_id, soft=False)
                actor_class: Any = ray.remote(PoolActor)
                handle = actor_class.options(
                    num_cpus=slot.core_count, num_gpus=slot.gpu_count, scheduling_strategy=node_affinity
                ).remote()
                self._actors[slot] = _ActorState(handle, handle.start_pool.remote(self._config, slot))
        if not self._actors:
            raise FacetrailError("--ray: no usable node is left; run the same command to resume")

    def _handle_lost_actor(self, slot: ActorSlot, cause: str) -> Iterator[tuple[Job, JobResult]]:
        """Kill and remove the actor in `slot`, warn with `cause`, and requeue its jobs.

        Yield a failure instead for each job that has lost MAX_ATTEMPTS actors.
        """
        actor = self._actors.pop(slot)
        actor.kill_actor()
        if not actor.has_started:
            self._failed_start_counts[slot] += 1
        self._on_warning(
            f"{slot.hostname}: an actor was lost, and its {actor.active_job_count} inputs restart ({cause})"
        )
        for job in actor.jobs_by_attempt_id.values():
            self._lost_attempt_counts[job] += 1
            if self._lost_attempt_counts[job] < MAX_ATTEMPTS:
                self._pending_jobs.append(job)
            else:
                yield job, JobResult(failure=f"{job.source}: {MAX_ATTEMPTS} actors were lost while they processed it")
