"""Loads recipes: TOML files with every setting that determines a model. The field names are the recipe's keys."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    with_config,
)

from facetrail.core.errors import UsageError
from facetrail.core.roi_geometry import ROI_MARGIN_FACTOR
from facetrail_kernels.pose import MAX_SUBSETS
from facetrail_train.settings import Augmentation, NetworkSettings, Probability, Schedule

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
# TOML has no null, so a recipe unsets one of these inherited keys with `false`.
OPTIONAL_KEYS = {"start_from", "detector", "network", "follower", "teacher", "ways", "profile_way", "layers"}
OPTIONAL_KEYS |= {"pose_noise_deg", "least_gain", "trees_per_part", "augmentation", "tree_faces", "quality_faces"}
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
SourceWeights = Annotated[dict[str, PositiveFloat], Field(min_length=1)]


@dataclass(frozen=True)
class DataSettings:
    """The section `[data]`. Paths are relative to --data."""

    faces: SourceWeights  # the sampling weight of each label file
    scenes: list[str]  # COCO files of face boxes
    validation_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.04  # the fraction of faces held out; doubled for scenes
    tree_faces: SourceWeights | None = None  # the trees' weights for those files and for the teacher's directories
    quality_faces: SourceWeights | None = None  # the sampling weights for the calibration of `quality`
    occluders: list[str] = field(default_factory=list)  # directories of RGBA images


@dataclass(frozen=True)
class TeacherSettings:
    """The section `[teacher]`."""

    unlabelled: SourceWeights  # the sampling weight of each directory of images among the pseudo-labels
    labelled_share: Probability = 0.25  # the fraction of each batch that still comes from [data.faces]
    backbone: str = "facebook/dinov2-base"  # a name on Hugging Face, or a directory
    layers: PositiveInt | None = None  # truncates a transformer to this many layers
    crop_px: Annotated[int, Field(ge=32, multiple_of=4)] = 224
    channels: Annotated[int, Field(ge=4)] = 128  # the decoder's channel count
    schedule: Schedule = field(default_factory=lambda: Schedule(9000, 64, 1.5e-3, decay_share=0.85, muon=False))
    backbone_rate_share: Probability = 0.07  # multiplies the learning rate for the backbone
    augmentation: Augmentation = field(default_factory=lambda: Augmentation(rough_share=0.15, occluded_share=0.3))
    # The label files of each annotation protocol. Each protocol has a head, and the first makes the pseudo-labels.
    # By default all files follow one protocol.
    ways: Annotated[dict[str, list[str]], Field(min_length=1)] | None = None
    profile_way: str | None = None  # the pseudo-labels are blended into this protocol's as the yaw increases
    most_doubt: PositiveFloat = 0.015  # the maximum mean distance from the flipped prediction, normalized by ROI side

    def __post_init__(self) -> None:
        if self.profile_way and self.profile_way not in (self.ways or ()):
            raise ValueError(f"profile_way {self.profile_way} is not a key of ways")


@dataclass(frozen=True)
class TreeSettings:
    """The section `[trees]`."""

    faces: PositiveInt  # the number of augmented crops, all of which stay in memory
    starts: PositiveInt = 1  # the number of initial shapes per crop
    start: Literal["mean", "posit", "ransac", "blend"] = "ransac"  # how the initial shape is computed
    subsets: Annotated[int, Field(ge=1, le=MAX_SUBSETS)] = 19  # the number of RANSAC subsets
    peak_sigma_px: Annotated[float, Field(ge=0)] = 0  # smooths the heatmaps before their peaks are found
    # The maximum pitch, yaw and roll added for further initial shapes. Without it, their landmarks are perturbed in 2D.
    pose_noise_deg: tuple[float, float, float] | None = None
    # The outer radius of each stage's FREAK pattern, normalized by the crop's side.
    pattern_radii: list[PositiveFloat] = field(default_factory=list)  # of the first stages, which read the heatmaps
    grey_radii: list[PositiveFloat] = field(default_factory=list)  # of the last stages, which read gray pixels
    whole_face_stages: NonNegativeInt | Literal["until_overfit"] = 1  # later stages move each part separately
    least_gain: float | None = None  # stop after a stage that lowers the validation error by a smaller fraction
    trees_per_landmark: PositiveInt = 6  # in a per-part stage; a whole-face stage has one
    trees_per_part: PositiveInt | None = None  # overrides trees_per_landmark, in any stage
    landmarks_per_tree: PositiveInt = 1  # the number of landmarks among which each split is selected
    depth: Annotated[int, Field(ge=1, le=8)] = 4
    candidates: PositiveInt = 100  # the number of splits tried at each node
    subsample: PositiveFraction = 1.0  # the fraction of the samples that each tree is fitted on
    split_samples: PositiveInt = 6000  # the maximum number of those that select its splits
    shrinkage: PositiveFraction = 0.2
    robust: Annotated[float, Field(ge=0)] = 0.015  # late stages' loss is linear above this, in crop sides; 0: never
    augmentation: Augmentation | None = None  # by default the landmark network's

    def __post_init__(self) -> None:
        if self.pose_noise_deg and self.start not in ("posit", "ransac"):
            raise ValueError(f"pose_noise_deg needs start to be posit or ransac, not {self.start}")

    @property
    def stages(self) -> list[tuple[str, float]]:
        """Each stage's input kind, "heatmaps" or "gray", and its pattern's radius."""
        heatmap_stages = [("heatmaps", radius) for radius in self.pattern_radii]
        return heatmap_stages + [("gray", radius) for radius in self.grey_radii]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Recipe:
    """A complete recipe."""

    name: str
    scheme: str
    seed: NonNegativeInt
    data: DataSettings
    trees: TreeSettings
    start_from: str | None = None  # a model whose networks are fine-tuned or, if their section is omitted, copied
    detector: NetworkSettings | None = None
    network: NetworkSettings | None = None  # the landmark network
    follower: NetworkSettings | None = None  # the tracking network; without it, the landmark network runs every frame
    teacher: TeacherSettings | None = None
    mirrored: bool = False  # whether inference also aligns each face flipped
    score_samples: PositiveInt = 12000  # the maximum number of detections that the face score is fitted on
    quality_samples: PositiveInt = 20000  # the maximum number of crops that `quality` is fitted on

    def __post_init__(self) -> None:
        if not self.start_from and not (self.detector and self.network):
            raise ValueError("without start_from, both [detector] and [network] are needed")
        if self.detector and self.detector.schedule.plateau:
            raise ValueError("the detector has no validation error, so detector.schedule.plateau must not be set")
        label_files = self.data.faces.keys()
        directories = self.teacher.unlabelled.keys() if self.teacher else set()
        unknown_names = {*(self.data.tree_faces or ()), *(self.data.quality_faces or ())} - label_files - directories
        if unknown_names:
            raise ValueError(f"{min(unknown_names)} is in tree_faces or quality_faces, but not in faces or unlabelled")
        duplicate_names = label_files & directories
        if duplicate_names:
            raise ValueError(f"{min(duplicate_names)} is in both faces and unlabelled")
        protocols = self.teacher and self.teacher.ways
        if protocols and sorted(name for names in protocols.values() for name in names) != sorted(label_files):
            raise ValueError("teacher.ways must list each file of [data.faces] once")
        if self.follower and self.follower.margin != ROI_MARGIN_FACTOR:
            raise ValueError(f"follower.margin must be {ROI_MARGIN_FACTOR}, not {self.follower.margin}")

    @property
    def augmentation(self) -> Augmentation:
        """The landmark network's augmentation, or the default one if that network is not trained."""
        return self.network.augmentation if self.network else Augmentation()


def list_bundled_recipes() -> list[str]:
    """Return the sorted names of the bundled recipes."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def _merge_settings(base_settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge the parsed recipe `overrides` into `base_settings` in place, section by section, and return the result.

    Overriding `data.faces` drops the inherited `[teacher]`, and `[data]` except `scenes` and `validation_share`. A key
    of `OPTIONAL_KEYS` whose value is false is deleted.
    """
    data_section = overrides.get("data")
    if isinstance(data_section, dict) and "faces" in data_section:
        # The teacher and the other keys of [data] refer to the base recipe's files.
        base_settings.pop("teacher", None)
        base_settings["data"] = {
            key: base_settings["data"][key]
            for key in ("scenes", "validation_share")
            if key in base_settings.get("data", ())
        }
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base_settings.get(key), dict):
            base_settings[key] = base_settings[key] | value
        else:
            base_settings[key] = value
    for table in (base_settings, *(section for section in base_settings.values() if isinstance(section, dict))):
        for key in OPTIONAL_KEYS & {key for key, value in table.items() if value is False}:
            del table[key]
    return base_settings


def _read_settings(recipe_name: str, directory: Path, child_paths: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the parsed recipe `recipe_name`, bundled or relative to `directory`, merged over the one that it extends.

    `child_paths` are the recipes that extend it, by which a cycle is detected. Raises UsageError on a cycle, or if a
    file is unreadable or not TOML.
    """
    bundled_names = list_bundled_recipes()
    path = RECIPE_DIRECTORY / f"{recipe_name}.toml" if recipe_name in bundled_names else directory / recipe_name
    if path.resolve() in child_paths:
        raise UsageError(f"{path}: extends itself")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"{recipe_name}: not one of {', '.join(bundled_names)}, nor a file ({error.strerror})"
        ) from error
    except ValueError as error:
        raise UsageError(f"{path}: not TOML ({error})") from error
    if "extends" not in settings:
        return settings
    base_settings = _read_settings(str(settings.pop("extends")), path.parent, (*child_paths, path.resolve()))
    return _merge_settings(base_settings, settings)


def load_recipe(recipe_name: str) -> Recipe:
    """Return the bundled recipe `recipe_name`, or else the one at that path. Raise UsageError if it is invalid."""
    try:
        return TypeAdapter(Recipe).validate_python(_read_settings(recipe_name, Path()))
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, cause['loc']))}: {cause['msg']}".lstrip(": ") for cause in error.errors())
        raise UsageError(f"{recipe_name}: {'; '.join(causes)}") from error
