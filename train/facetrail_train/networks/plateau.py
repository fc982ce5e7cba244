"""Decides when to reduce the learning rate, from the validation error."""

import torch
from torch import Tensor, nn

from facetrail_train.settings import Plateau


class PlateauScheduler:
    """Counts the plateaus of the validation error, and keeps the best weights.

    Checkpoints store `state`, whose keys are "lowest" (the minimum error), "idle_epochs" (the epochs since the last
    improvement or reduction), "cuts" (the number of plateaus) and "best/NAME" (the weights).
    """

    def __init__(self, settings: Plateau, network: nn.Module) -> None:
        self._settings = settings
        self._network = network
        self.state = {"lowest": torch.tensor(torch.inf), "idle_epochs": torch.tensor(0), "cuts": torch.tensor(0)}
        self.state |= self._copy_weights()

    def _copy_weights(self) -> dict[str, Tensor]:
        """Return a copy of the network's state, under the keys that the best weights have in `state`."""
        return {f"best/{name}": value.clone() for name, value in self._network.state_dict().items()}

    @property
    def reduction_count(self) -> int:
        """The number of plateaus so far, each of which reduces the learning rate."""
        return int(self.state["cuts"])

    @property
    def has_converged(self) -> bool:
        """Whether a plateau has followed the last allowed reduction."""
        return self.reduction_count > self._settings.cuts

    def end_epoch(self, validation_error: float) -> None:
        """Keep the weights if `validation_error` is the lowest so far, or else count the epoch towards a plateau."""
        error = torch.tensor(validation_error)
        self.state["idle_epochs"] += 1
        if error < self.state["lowest"]:
            self.state |= self._copy_weights() | {"lowest": error, "idle_epochs": torch.tensor(0)}
        elif self.state["idle_epochs"] >= self._settings.epochs:
            self.state |= {"cuts": self.state["cuts"] + 1, "idle_epochs": torch.tensor(0)}

    def restore_best_weights(self) -> None:
        """Load the weights of the lowest validation error into the network."""
        self._network.load_state_dict({name: self.state[f"best/{name}"] for name in self._network.state_dict()})
