"""The training loop: its schedule, checkpoints and optimizers."""

import itertools

import numpy as np
import pytest
import torch

from facetrail.model.layers import make_conv_block
from facetrail_train.device import get_training_device
from facetrail_train.networks import training_loop
from facetrail_train.networks.muon import orthogonalize_matrices
from facetrail_train.networks.training_loop import Validation, run_training_loop
from facetrail_train.settings import Plateau, Schedule


def test_a_plateau_reduces_the_learning_rate_and_the_best_weights_are_restored(tmp_path):
    network = torch.nn.Linear(1, 1, bias=False)
    errors = iter([5, 4, 4, 4, 3, 9, 9, 9, 9, 9])
    weights = []

    def record_weight_and_get_error():
        weights.append(network.weight.item())
        return next(errors), ""

    schedule = Schedule(1000, 2, learning_rate=0.1, weight_decay=0, plateau=Plateau(2, 0.1, cuts=1), muon=False)
    validation = Validation(record_weight_and_get_error, steps_per_epoch=1)
    checkpoint_path = tmp_path / "checkpoint"
    run_training_loop("test", network, lambda: {"loss": network.weight.sum()}, schedule, 0, checkpoint_path, validation)
    assert -np.diff(weights[:7]) == pytest.approx([0.1] * 3 + [0.01] * 3, rel=1e-3)
    assert len(weights) == 8  # seven epochs, and the final log line
    assert network.weight.item() == weights[4]


def test_resumed_training_ends_with_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_S", 0)

    def train_network(checkpoint_name, max_step_count):
        """Return the weights after step 8, or raise InterruptedError if that takes over `max_step_count` steps."""
        torch.manual_seed(0)
        network = torch.nn.Sequential(make_conv_block(3, 4), torch.nn.Conv2d(4, 2, 3))
        step_counter = itertools.count(1)

        def compute_losses():
            if next(step_counter) > max_step_count:
                raise InterruptedError
            images = torch.rand((2, 3, 8, 8), device=get_training_device())
            return {"loss": network(images).square().mean()}

        run_training_loop("test", network, compute_losses, Schedule(8, 2), 0, tmp_path / checkpoint_name)
        return network.state_dict()

    with pytest.raises(InterruptedError):
        train_network("interrupted", 2)
    torch.testing.assert_close(train_network("interrupted", 6), train_network("uninterrupted", 8))


def test_muon_moves_singular_values_near_one():
    matrices = [
        torch.randn(8, column_count, generator=torch.manual_seed(0)) * scale
        for column_count, scale in ((30, 1e-4), (90, 50))
    ]
    for matrix, orthogonalized_matrix in zip(matrices, orthogonalize_matrices(matrices), strict=True):
        u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
        torch.testing.assert_close(u.T @ orthogonalized_matrix @ vt.T, torch.eye(8), atol=0.35, rtol=0)
