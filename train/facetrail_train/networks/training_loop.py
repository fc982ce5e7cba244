"""The training loop of all networks: optimizers, learning rate schedule, logging and checkpoints."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from facetrail.core.output import open_output
from facetrail_train.device import copy_to_device, get_training_device, seed_generators
from facetrail_train.networks.muon import Muon
from facetrail_train.networks.plateau import PlateauScheduler
from facetrail_train.progress import log_message, show_progress
from facetrail_train.settings import Schedule

CHECKPOINT_INTERVAL_S = 120  # The time between two checkpoints, and between two log lines.
# The steps before a CUDA graph is captured. They allocate the optimizers' state and let cuDNN select its algorithms.
EAGER_STEP_COUNT = 3
MAX_GRADIENT_NORM = 5.0  # The gradient of all parameters is clipped to this norm.

type Losses = dict[str, Tensor]


class Validation(NamedTuple):
    """How, and how often, a network is validated."""

    compute_error: Callable[[], tuple[float, str]]  # returns the validation error, and a suffix for the log line
    steps_per_epoch: int


def _create_optimizers(
    network: nn.Module, schedule: Schedule, learning_rate_scales: Mapping[Tensor, float]
) -> list[Optimizer]:
    """Return AdamW and Muon, which updates the bias-free convolutions that have no entry in `learning_rate_scales`.

    Each group's learning rate is a tensor, so that a captured CUDA graph follows the schedule.
    """
    muon_weights: dict[Tensor, None] = {}  # An ordered set: `in` on a list would compare the tensors' values.
    if schedule.muon:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is None and layer.weight not in learning_rate_scales:
                muon_weights[layer.weight] = None
    adam_weights: dict[tuple[float, float], list[Tensor]] = {}
    for weight in network.parameters():
        if weight not in muon_weights:
            weight_decay = schedule.weight_decay if weight.ndim > 1 else 0.0
            adam_weights.setdefault((learning_rate_scales.get(weight, 1), weight_decay), []).append(weight)
    parameter_groups = [
        {
            "params": weights,
            "lr": copy_to_device(0, torch.float32),
            "lr_scale": learning_rate_scale,
            "weight_decay": weight_decay,
        }
        for (learning_rate_scale, weight_decay), weights in adam_weights.items()
    ]
    adam = torch.optim.AdamW(
        parameter_groups, betas=schedule.betas, fused=True, capturable=get_training_device().type == "cuda"
    )
    return [adam, Muon(list(muon_weights), copy_to_device(0, torch.float32), schedule.weight_decay)]


class _CudaGraphStep:
    """Wraps a training step: runs it eagerly `EAGER_STEP_COUNT` times, then captures and replays it as a CUDA graph."""

    def __init__(self, run_step: Callable[[], Losses]) -> None:
        self._run_step = run_step
        self._call_count = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._graph_outputs: Losses = {}

    def __call__(self) -> Losses:
        """Run one step and return its losses. The next replay overwrites them."""
        self._call_count += 1
        if self._call_count <= EAGER_STEP_COUNT:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                losses = self._run_step()
            torch.cuda.synchronize()
            return losses
        if self._call_count == EAGER_STEP_COUNT + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._graph_outputs = self._run_step()
        self._graph.replay()
        return self._graph_outputs


def _save_checkpoint(
    path: Path, loop_state: dict[str, Tensor], network: nn.Module, optimizers: list[Optimizer]
) -> None:
    """Atomically write `loop_state` and the states of `network` and `optimizers` to the safetensors file `path`."""
    tensors = loop_state | {f"network/{name}": value for name, value in network.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for weight_index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{optimizer_index}/{weight_index}/{name}": value for name, value in state.items()}
    with open_output(path, overwrite=True) as file:
        file.write(save({name: value.contiguous() for name, value in tensors.items()}))


def _load_checkpoint(path: Path, network: nn.Module, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    """Restore the states of `network` and `optimizers` from `path`, and return all tensors of that file."""
    tensors = load_file(path)
    network.load_state_dict({name: tensors[f"network/{name}"] for name in network.state_dict()})
    for optimizer_index, optimizer in enumerate(optimizers):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for key, value in tensors.items():
            if key.startswith(f"{optimizer_index}/"):
                _, weight_index, name = key.split("/")
                weight = weights[int(weight_index)]
                # The fused optimizer needs its state in the same memory layout as the weight.
                buffer = torch.empty_like(weight) if value.ndim else torch.empty((), device=weight.device)
                optimizer.state[weight][name] = buffer.copy_(value)
    return tensors


class _IntervalStatistics:
    """The mean losses and the throughput of the steps since this object was created."""

    def __init__(self) -> None:
        self._start_time_s = time.monotonic()
        self._step_count = 0
        self._loss_names: list[str] = []
        self._loss_sums = copy_to_device(0.0)

    @property
    def elapsed_s(self) -> float:
        """The seconds since this object was created."""
        return time.monotonic() - self._start_time_s

    @property
    def steps_per_s(self) -> float:
        return self._step_count / self.elapsed_s

    def add_step(self, losses: Losses) -> None:
        """Accumulate the `losses` of one step, without synchronizing with the device."""
        self._step_count += 1
        self._loss_names = list(losses)
        self._loss_sums = self._loss_sums + torch.stack(list(losses.values()))

    def format_mean_losses(self) -> str:
        """Return each loss's name and mean. This waits for the device to finish the steps."""
        named_loss_sums = zip(self._loss_names, self._loss_sums.tolist(), strict=True)
        return ", ".join(f"{name} {loss_sum / self._step_count:.3f}" for name, loss_sum in named_loss_sums)


def run_training_loop(
    network_name: str,
    network: nn.Module,
    compute_losses: Callable[[], Losses],
    schedule: Schedule,
    seed: int,
    checkpoint_path: Path,
    validation: Validation | None = None,
    learning_rate_scales: Mapping[Tensor, float] | None = None,
) -> float:
    """Train `network` to minimize the sum of `compute_losses()`, and return the last interval's samples per second.

    `compute_losses` must not synchronize with the device. Training resumes from `checkpoint_path` if it exists. Each
    step is seeded from `seed` and its index, so resuming does not change the result. `learning_rate_scales` multiplies
    the learning rate of individual parameters. The checkpoint is written every `CHECKPOINT_INTERVAL_S` and at the end.
    `network` is left on the training device in evaluation mode, with its best weights if `schedule.plateau` is set.
    cuDNN is set to deterministic.
    """
    torch.backends.cudnn.deterministic = True
    network.to(get_training_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizers = _create_optimizers(network, schedule, learning_rate_scales or {})
    plateau = PlateauScheduler(schedule.plateau, network) if schedule.plateau else None
    first_step = 0
    if checkpoint_path.exists():
        checkpoint = _load_checkpoint(checkpoint_path, network, optimizers)
        first_step = int(checkpoint["step"])
        if plateau:
            plateau.state = {key: checkpoint[key] for key in plateau.state}

    def run_eager_step() -> Losses:
        """Update the weights on one batch, and return its detached losses."""
        network.zero_grad()
        losses = compute_losses()
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        for optimizer in optimizers:
            optimizer.step()
        return {name: loss.detach() for name, loss in losses.items()}

    def run_validation() -> tuple[float, str]:
        """Return the validation error and log suffix, in evaluation mode, or (0.0, "") without `validation`."""
        network.eval()
        result = validation.compute_error() if validation else (0.0, "")
        network.train()
        return result

    run_step = _CudaGraphStep(run_eager_step) if get_training_device().type == "cuda" else run_eager_step
    statistics = _IntervalStatistics()
    samples_per_s = 0.0
    network.train()
    for step in show_progress(network_name, range(first_step, schedule.steps)):
        if plateau and plateau.has_converged:
            break
        seed_generators(seed, step)
        learning_rate = schedule.compute_learning_rate(step, plateau.reduction_count if plateau else 0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(group["lr_scale"] * learning_rate)
        statistics.add_step(run_step())
        is_last_step = step + 1 == schedule.steps
        if plateau and validation and (is_last_step or (step + 1) % validation.steps_per_epoch == 0):
            plateau.end_epoch(float(run_validation()[0]))
        if is_last_step or statistics.elapsed_s > CHECKPOINT_INTERVAL_S or (plateau and plateau.has_converged):
            mean_losses = statistics.format_mean_losses()
            samples_per_s = statistics.steps_per_s * schedule.batch
            loop_state = {"step": torch.tensor(step + 1)} | (plateau.state if plateau else {})
            _save_checkpoint(checkpoint_path, loop_state, network, optimizers)
            _, validation_summary = run_validation()
            log_message(
                f"{network_name} step {step + 1}/{schedule.steps}, {samples_per_s:.0f} samples/s: "
                f"{mean_losses}{validation_summary}"
            )
            statistics = _IntervalStatistics()
        elif step == first_step + EAGER_STEP_COUNT:
            # The throughput excludes the eager steps and the graph's capture.
            statistics = _IntervalStatistics()
    if plateau:
        plateau.restore_best_weights()
    network.eval().zero_grad()
    return samples_per_s
