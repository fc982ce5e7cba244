"""The device that the networks train on, its precision and its random number generators."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facetrail.core.devices import choose_devices
from facetrail_train.progress import log_message


@cache
def get_training_device() -> torch.device:
    """Return the first usable GPU, or else the CPU."""
    device_names, warning = choose_devices("auto")
    if warning:
        log_message(warning)
    return torch.device(device_names[0])


def copy_to_device(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` as a tensor on the training device. A call within a step would break its CUDA graph."""
    return torch.as_tensor(np.asarray(values), dtype=dtype, device=get_training_device())


def use_mixed_precision() -> torch.autocast:
    """Return an autocast context for bfloat16. It is enabled only on a GPU, since bfloat16 is slow on most CPUs."""
    is_cuda = get_training_device().type == "cuda"
    return torch.autocast("cuda" if is_cuda else "cpu", torch.bfloat16, enabled=is_cuda, cache_enabled=False)


def seed_generators(*seeds: int) -> np.random.Generator:
    """Seed torch's generators on every device from `seeds`, and return a NumPy generator seeded from them too."""
    rng = np.random.default_rng(seeds)
    torch.manual_seed(rng.integers(2**62))
    return rng
