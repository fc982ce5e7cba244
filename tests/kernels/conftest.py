"""`device` runs a test on every device, and `cuda_device` on those that run CUDA sources. `-k gpu` selects the GPU."""

import numpy as np
import pytest

from facetrail_kernels.device import CPU
from support.host_device import HostDevice


@pytest.fixture(scope="session")
def cpu():
    return CPU


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """Return a device that runs the CUDA sources on the CPU."""
    return HostDevice(tmp_path_factory.mktemp("host_cuda"))


@pytest.fixture(params=["cpu", "emulator", "gpu"])
def device(request):
    """Return each device in turn: the CPU, the CUDA emulator and the GPU."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["emulator", "gpu"])
def cuda_device(request):
    """Return each device that runs the CUDA sources: the emulator and the GPU."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
