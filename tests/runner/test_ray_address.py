"""No address makes facetrail start a Ray head."""

from pathlib import Path
from unittest import mock

import pytest

from facetrail import Options, UsageError
from facetrail.model.bundle import find_model
from facetrail.runner.cluster import Cluster
from facetrail.runner.jobs import RunSettings


@pytest.mark.parametrize(("address", "expected_message"), [("local", "--ray local"), ("auto", "RAY_ADDRESS=local")])
def test_local_is_refused_before_ray_is_initialized(monkeypatch, address, expected_message):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    settings = RunSettings(find_model("default"), "cpu", Options())
    with (
        mock.patch("ray.init", side_effect=AssertionError("ray.init was called")),
        pytest.raises(UsageError, match=expected_message),
    ):
        Cluster(address, settings, "default", Path("out"), None, 60, print)
