"""The Muon optimizer of Jordan et al. torch's own rejects convolutions, and uses bfloat16, which is slow on CPUs."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95  # The decay of the gradient's moving average.


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return `matrices` with all singular values moved near 1, by batched Newton-Schulz steps on their Gram matrices.

    All must have the same number of rows, and at least as many columns as rows.
    """
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    squared_norm = gram.diagonal(0, 1, 2).sum(1).view(-1, 1, 1) + 1e-24
    identity = torch.eye(gram.shape[1], device=gram.device)
    gram = gram / squared_norm
    transforms = identity * squared_norm.rsqrt()
    for _ in range(5):
        factor = torch.baddbmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
        transforms = factor @ transforms
        gram = factor @ gram @ factor
    return [transform @ matrix for transform, matrix in zip(transforms, matrices, strict=True)]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates and decoupled weight decay."""

    def __init__(self, weights: Sequence[Tensor], learning_rate: Tensor, weight_decay: float) -> None:
        super().__init__([{"params": weights}], {"lr": learning_rate, "lr_scale": 1, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each weight from its gradient. Weights whose matrices have the same shorter side share a batch."""
        [parameter_group] = self.param_groups
        batches = defaultdict(list)
        for weight in parameter_group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            direction = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            is_transposed = len(direction) > direction.shape[1]
            batches[min(direction.shape)].append((weight, is_transposed, direction.T if is_transposed else direction))
        decay_factor = 1 - parameter_group["lr"] * parameter_group["weight_decay"]
        for batch in batches.values():
            updates = orthogonalize_matrices([direction for _, _, direction in batch])
            for (weight, is_transposed, _), update in zip(batch, updates, strict=True):
                update_scale = 0.2 * update.shape[1] ** 0.5  # matches the magnitude of Adam's updates
                update = (update.T if is_transposed else update).reshape(weight.shape)
                weight.mul_(decay_factor).addcmul_(update, parameter_group["lr"], value=-update_scale)
