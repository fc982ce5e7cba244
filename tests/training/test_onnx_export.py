"""Export of networks to ONNX."""

import numpy as np
import pytest
import torch

from facetrail.model.backend import load_onnx_network
from facetrail.model.detector_network import DetectorNetwork
from facetrail.model.landmark_network import TrackingNetwork
from facetrail_train.export.bundle import export_network
from support.training import DEFAULT_MODEL


@pytest.mark.parametrize("channel_count", [1, 3])
def test_the_optimized_graph_gives_identical_outputs(tmp_path, monkeypatch, channel_count):
    torch.manual_seed(0)
    if channel_count == 3:
        network = DetectorNetwork([8, 8, 16, 16])
    else:
        network = TrackingNetwork(5, **DEFAULT_MODEL.network_configs["follower"])
    images = np.random.default_rng(0).integers(0, 256, (4, 64, 64, channel_count), np.uint8)
    export_network(network, tmp_path / "optimized", [0], images, int8=True)
    monkeypatch.setattr(f"{export_network.__module__}.optimize_graph", lambda graph: None)
    export_network(network, tmp_path / "reference", [0], images, int8=True)
    optimized_graph = (tmp_path / "optimized.onnx").read_bytes()
    assert b"Concat" in optimized_graph
    assert optimized_graph != (tmp_path / "reference.onnx").read_bytes()
    actual_outputs = load_onnx_network(tmp_path / "optimized.onnx", 1)(images)
    expected_outputs = load_onnx_network(tmp_path / "reference.onnx", 1)(images)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected)
