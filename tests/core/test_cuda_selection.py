"""Which CUDA devices a requested device name selects."""

import pytest

from facetrail.core import devices
from facetrail.core.errors import UsageError


def test_an_unusable_gpu_gives_a_warning_for_auto_and_an_error_for_cuda(monkeypatch):
    monkeypatch.setattr(devices, "get_gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "get_gpu_unavailable_reason", lambda gpu_index: "no CuPy")
    assert devices.choose_devices("auto") == (["cpu"], "Not using the GPU: no CuPy")
    with pytest.raises(UsageError, match="no CuPy"):
        devices.choose_devices("cuda")


def test_every_gpu_is_selected_unless_an_index_is_specified(monkeypatch):
    monkeypatch.setattr(devices, "get_gpu_count", lambda: 2)
    monkeypatch.setattr(devices, "get_gpu_unavailable_reason", lambda gpu_index: None)
    assert devices.choose_devices("auto") == devices.choose_devices("cuda") == (["cuda:0", "cuda:1"], None)
    assert devices.choose_devices("cuda:1") == (["cuda:1"], None)
