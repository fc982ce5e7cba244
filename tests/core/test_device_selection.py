"""The choice between the CPU and a GPU by the size of the workload."""

import pytest

from facetrail.core import devices


@pytest.mark.parametrize(
    ("requested_device", "input_megabytes", "cost_factor", "expected_device"),
    [("auto", 5, 1, "cpu"), ("auto", 500, 1, "auto"), ("auto", 20, 10, "auto"), ("cuda", 0, 1, "cuda")],
)
def test_auto_selects_cpu_for_short_jobs(monkeypatch, requested_device, input_megabytes, cost_factor, expected_device):
    monkeypatch.setattr(devices.loky, "cpu_count", lambda: 16)
    assert devices.select_device_for_workload(requested_device, input_megabytes * 10**6, cost_factor) == expected_device
