"""The settings that every network has in a recipe. The field names are the recipe's keys."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from facetrail.core.roi_geometry import ROI_MARGIN_FACTOR

Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Augmentation:
    """How crops are augmented.

    Each pair is a fine and a coarse standard deviation: an ROI has a small error if it comes from landmarks, and a
    large one if it comes from the detector.
    """

    rough_share: Probability = 0.25  # the fraction of crops that use the coarse values
    shift: tuple[float, float] = (0.025, 0.07)  # as a fraction of the ROI's side
    scale: tuple[float, float] = (0.06, 0.15)  # of the logarithm of the side
    turn_deg: tuple[float, float] = (6.0, 22.0)  # of the roll
    stretch: float = 0.04  # the standard deviation of anisotropic scaling, and twice that of shear
    occluded_share: Probability = 0.35  # the fraction of crops that get an occluder
    occluders: Literal["natural", "rectangles"] = "natural"
    degraded_share: Probability = 1.0  # the fraction of crops that may get color jitter, blur, noise or compression
    uniform: bool = False  # whether shift, scale and turn_deg are instead the bounds of uniform distributions


NO_AUGMENTATION = Augmentation(
    rough_share=0, shift=(0, 0), scale=(0, 0), turn_deg=(0, 0), stretch=0, occluded_share=0, degraded_share=0
)


@dataclass(frozen=True)
class Plateau:
    """Reduces the learning rate when the validation error stops improving."""

    epochs: PositiveInt  # the number of epochs without improvement before a reduction
    factor: Annotated[float, Field(gt=0, lt=1)]  # multiplies the learning rate at each reduction
    cuts: NonNegativeInt = 2  # the number of reductions; the next plateau ends training


@dataclass(frozen=True)
class Schedule:
    """The optimizer's settings and its learning rate schedule."""

    steps: NonNegativeInt  # the number of optimizer steps; with `plateau`, the maximum
    batch: Annotated[int, Field(ge=2)]  # the batch size
    learning_rate: PositiveFloat = 3e-3
    weight_decay: float = 0.05
    decay_share: PositiveFloat = 0.6  # the final fraction of the steps, over which the learning rate decays to zero
    plateau: Plateau | None = None  # replaces that decay; training then returns its best weights, not its last
    muon: bool = True  # whether Muon updates the hidden convolutions; AdamW updates all other weights
    betas: tuple[float, float] = (0.9, 0.99)  # of AdamW

    def compute_learning_rate(self, step: int, reduction_count: int = 0) -> float:
        """Return the learning rate at `step` or, with `plateau`, after `reduction_count` reductions.

        Without `plateau`, a linear warmup is followed by a linear decay over the last `decay_share` of the steps.
        """
        if self.plateau:
            return self.learning_rate * self.plateau.factor**reduction_count
        warmup_factor = (step + 1) / min(100, self.steps / 10)
        return self.learning_rate * min(1, warmup_factor, (1 - step / self.steps) / self.decay_share)


@dataclass(frozen=True)
class NetworkSettings:
    """The section `[detector]`, `[network]` or `[follower]` of a recipe."""

    shape: dict[str, Any]  # the architecture: the keyword arguments of the network's constructor
    schedule: Schedule
    int8: bool = True  # whether the ONNX graph, which runs on a CPU, is quantized
    augmentation: Augmentation = field(default_factory=Augmentation)
    # A crop's side divided by the longer side of the landmarks' bounding box.
    margin: Annotated[float, Field(ge=1)] = ROI_MARGIN_FACTOR
    # Photographs show few blinks and little speech, so both are simulated by warping.
    blink_share: Probability = 0.08  # the fraction of crops whose eyes are squeezed
    pinch_share: Probability = 0.15  # the fraction of crops that are squeezed at a random landmark
    favour_rare: bool = True  # whether closed eyes, open mouths, large head angles and occlusions are oversampled
