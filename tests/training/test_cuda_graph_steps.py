"""A training step must be capturable as one CUDA graph. torch's `meta` device, which has no values, checks that."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from facetrail.model.detector_network import DetectorNetwork
from facetrail.model.landmark_network import TrackingNetwork, build_landmark_network
from facetrail_train import device
from facetrail_train.data.image_store import ImageStore
from facetrail_train.dataset import TrainingDataset
from facetrail_train.networks import training_loop
from facetrail_train.networks.candidates import Candidates
from facetrail_train.networks.detector import train_detector
from facetrail_train.networks.landmarks import train_landmarks
from facetrail_train.networks.tiles import TileSampler
from facetrail_train.recipe import DataSettings, TeacherSettings, load_recipe
from facetrail_train.settings import Schedule
from facetrail_train.teacher.network import TeacherNetwork
from support.training import write_backbone

NETWORK_KINDS = "detector", "network", "follower", "paper", "teacher"


def train_network(network_kind, data_directory, output_directory, step_count):
    """Return a new network of one of `NETWORK_KINDS`, trained for `step_count` steps on the tiny dataset."""
    recipe = load_recipe("3dde-paper" if network_kind == "paper" else "labelled")
    tiny_recipe = replace(
        recipe, data=DataSettings({"faces.json": 1}, ["scenes.json"], 0), network=None, start_from="default"
    )
    dataset = TrainingDataset(tiny_recipe, data_directory)
    candidates = Candidates(*dataset.sample_background_rois(4, np.random.default_rng(0)))
    schedule = Schedule(step_count, batch=6)
    settings = replace(recipe.follower if network_kind == "follower" else recipe.network, schedule=schedule)
    checkpoint_path = output_directory / "checkpoint"
    protocol_indices = None
    torch.manual_seed(0)
    if network_kind == "detector":
        network = DetectorNetwork(**recipe.detector.shape)
        train_detector(network, TileSampler(dataset), schedule, 0, checkpoint_path)
        return network
    if network_kind == "teacher":
        backbone = str(write_backbone(output_directory))
        teacher_settings = TeacherSettings({".": 1}, backbone=backbone, crop_px=settings.shape["crop_px"])
        network = TeacherNetwork(teacher_settings, np.ones((2, 68), bool))
        protocol_indices = np.zeros(1, int)
    elif network_kind == "follower":
        network = TrackingNetwork(68, **settings.shape)
    else:
        network = build_landmark_network(68, **settings.shape)
    train_landmarks(network_kind, network, dataset, candidates, settings, 0, checkpoint_path, protocol_indices)
    return network


class OperationRecorder(TorchDispatchMode):
    """Records each torch operation with its input shapes, and fails if one takes a non-scalar host tensor."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{operation} takes a host tensor"
        self.calls.append((operation, [tensor.shape for tensor in tensors]))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("network_kind", NETWORK_KINDS)
def test_steps_have_identical_operations_and_no_host_transfers(
    data_directory, tmp_path, monkeypatch, request, network_kind
):
    recorders = []

    def record_two_steps(description, steps):
        """Replace `show_progress`: yield one warm-up step and two recorded steps, and then abort training."""
        yield steps[0]
        for step in steps[1:3]:
            with OperationRecorder() as recorder:
                yield step
            recorders.append(recorder)
        raise KeyboardInterrupt  # The log line of the last step would read the losses.

    def allocate_crops(self, image_indices, matrices, side_px, channel_count=3):
        """Replace `ImageStore.extract_crops`, whose kernel can't run on the `meta` device."""
        assert matrices.shape == (len(image_indices), 2, 3)
        return matrices.new_empty(len(image_indices), channel_count, side_px, side_px)

    request.addfinalizer(device.get_training_device.cache_clear)
    device.get_training_device.cache_clear()
    monkeypatch.setattr(device, "choose_devices", lambda _: (["meta"], None))
    monkeypatch.setattr(training_loop, "show_progress", record_two_steps)
    monkeypatch.setattr(ImageStore, "extract_crops", allocate_crops)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # The fused step has no `meta` implementation.
    with suppress(KeyboardInterrupt):
        train_network(network_kind, data_directory, tmp_path, 9)
    assert len(recorders[0].calls) > 500
    assert recorders[0].calls == recorders[1].calls


@pytest.mark.parametrize("network_kind", NETWORK_KINDS)
def test_on_a_gpu_captured_steps_match_eager_steps(gpu, data_directory, tmp_path, monkeypatch, network_kind):
    captured_state = train_network(network_kind, data_directory, tmp_path, 8).state_dict()
    (tmp_path / "checkpoint").unlink()
    monkeypatch.setattr(training_loop, "_CudaGraphStep", lambda run_step: run_step)
    eager_state = train_network(network_kind, data_directory, tmp_path, 8).state_dict()
    (tmp_path / "checkpoint").unlink()
    initial_state = train_network(network_kind, data_directory, tmp_path, 0).state_dict()

    def compute_distance_to_eager(state):
        """Return the squared distance of the weights in `state` from those after the eager steps."""
        return sum(
            (eager_state[tensor_name] - state[tensor_name]).float().square().sum()
            for tensor_name in eager_state
            if "weight" in tensor_name
        )

    assert compute_distance_to_eager(captured_state) < 0.1 * compute_distance_to_eager(initial_state)
