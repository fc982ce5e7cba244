"""Random sampling on the training device. No result's shape depends on a sampled value, as a CUDA graph requires."""

import math

import numpy as np
import torch
from torch import Tensor

from facetrail_train.device import copy_to_device, get_training_device


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    """Return a float tensor of `shape`, uniform in [low, high)."""
    return torch.empty(shape, device=get_training_device()).uniform_(low, high)


def sample_normal(sigma: float, *shape: int) -> Tensor:
    """Return a float tensor of `shape`, normal with mean 0 and standard deviation `sigma`."""
    return torch.empty(shape, device=get_training_device()).normal_(0, sigma)


def sample_bernoulli(probability: float, *shape: int) -> Tensor:
    """Return a bool tensor of `shape` whose elements are true with `probability`."""
    return sample_uniform(0, 1, *shape) < probability


def sample_indices(stop: int, sample_count: int) -> Tensor:
    """Return `sample_count` integers, uniform in [0, stop)."""
    return torch.randint(stop, (sample_count,), device=get_training_device())


def sample_signs(*shape: int) -> Tensor:
    """Return a float tensor of `shape` whose elements are -1 or 1 with equal probability."""
    return 1 - 2.0 * sample_bernoulli(0.5, *shape)


class WeightedSampler:
    """Samples indices with replacement, in proportion to `weights` [N]."""

    def __init__(self, weights: np.ndarray) -> None:
        self._cumulative_probabilities = copy_to_device(np.cumsum(weights)[:-1] / np.sum(weights), torch.float64)

    def sample_indices(self, sample_count: int) -> Tensor:
        """Return `sample_count` indices into the weights."""
        quantiles = torch.rand(sample_count, dtype=torch.float64, device=self._cumulative_probabilities.device)
        return torch.searchsorted(self._cumulative_probabilities, quantiles, right=True)


class RandomSubset:
    """A random `fraction` of the rows of a batch, so that an effect is computed only for those.

    A CUDA graph needs a fixed `size`, so it is rounded up. The last row is written back only with the probability
    that makes the expected fraction exact.
    """

    def __init__(self, fraction: float, batch_size: int) -> None:
        self.size = math.ceil(fraction * batch_size)
        self._indices = sample_uniform(0, 1, batch_size).argsort()[: self.size]
        self._is_last_included = sample_bernoulli(fraction * batch_size - self.size + 1)

    def gather(self, batch: Tensor) -> Tensor:
        """Return a copy of the subset's rows [size, ...] of `batch`."""
        return batch.index_select(0, self._indices)

    def scatter(self, batch: Tensor, rows: Tensor) -> None:
        """Write `rows` [size, ...] to the subset's rows of `batch`. `rows[-1]` may be modified in place."""
        rows[-1:] = torch.where(self._is_last_included, rows[-1:], batch.index_select(0, self._indices[-1:]))
        batch.index_copy_(0, self._indices, rows)
