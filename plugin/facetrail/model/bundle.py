"""A model bundle: a directory of JSON, safetensors and ONNX files. None of them is a pickle."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from facetrail.core.errors import UsageError
from facetrail.core.roi_geometry import ROI_MARGIN_FACTOR
from facetrail.core.schemes import Scheme
from facetrail.model.thresholds import Thresholds

FORMAT_VERSION = 4
MIN_FORMAT_VERSION = 3  # the oldest format that can be read
BUNDLED_MODELS_DIRECTORY = Path(__file__).parent / "bundled"
DESCRIPTION_FILENAME = "model.json"


def list_weight_files(network_names: Iterable[str]) -> list[str]:
    """Return the weight file names for `network_names`: safetensors and ONNX for each, and the cascade's."""
    network_files = [f"{name}.{extension}" for name in network_names for extension in ("safetensors", "onnx")]
    return [*network_files, "cascade.safetensors"]


@dataclass(frozen=True)
class CropConfig:
    """How faces are cropped for a model's landmark network. `margin` and `mirrored` are keys in model.json."""

    crop_px: int  # the crop's side
    margin: float = ROI_MARGIN_FACTOR  # the crop's side divided by the longer side of the landmarks' box
    mirrored: bool = False  # whether the results of each crop and its horizontal flip are averaged

    def expand_rois(self, rois: np.ndarray) -> np.ndarray:
        """Return the squares [N, 4] that are cropped for `rois` [N, 4], whose sides are scaled to this `margin`."""
        return rois * [1, 1, self.margin / ROI_MARGIN_FACTOR, 1]


@dataclass(frozen=True)
class ModelBundle:
    """A stored model's description. Its weights are loaded separately."""

    path: Path  # the directory of the weight files
    name: str
    hash: str  # of model.json, which contains the hashes of the weight files
    scheme: Scheme
    crop_config: CropConfig
    # The constructor arguments of "detector", "network" (the landmark network) and, optionally, "follower" (the
    # tracking network).
    network_configs: dict[str, dict[str, Any]]
    thresholds: Thresholds


def list_bundled_models() -> list[str]:
    """Return the sorted names of the models that are installed with the package."""
    return sorted(path.parent.name for path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{DESCRIPTION_FILENAME}"))


@cache
def load_default_cascade_array(array_name: str) -> np.ndarray:
    """Return `array_name` from the default model's cascade, as a fallback for a table or model that lacks it."""
    with safe_open(BUNDLED_MODELS_DIRECTORY / "default/cascade.safetensors", "numpy") as file:
        return file.get_tensor(array_name)


def find_model(name_or_path: str) -> ModelBundle:
    """Return the bundled model named `name_or_path`, or else the model in the directory `name_or_path`.

    Raise UsageError if there is none, if its format is unsupported, or if one of its files is unreadable or corrupt.
    """
    bundled_names = list_bundled_models()
    directory = BUNDLED_MODELS_DIRECTORY / name_or_path if name_or_path in bundled_names else Path(name_or_path)
    if not (directory / DESCRIPTION_FILENAME).is_file():
        raise UsageError(
            f"{name_or_path}: not a bundled model ({', '.join(bundled_names)}), "
            f"nor a directory with {DESCRIPTION_FILENAME}"
        )
    try:
        return _read_bundle(directory)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{directory / DESCRIPTION_FILENAME}: not a model's description ({error!r})") from error


def _read_bundle(directory: Path) -> ModelBundle:
    """Return the model in `directory`, after checking its format version and the hashes of its weight files.

    Raise UsageError if either check fails. In model.json, "shapes" has the network configurations, and "view" the crop
    configuration.
    """
    description_json = (directory / DESCRIPTION_FILENAME).read_text(encoding="utf-8-sig")
    description = json.loads(description_json)
    _check_format_version(directory, description["format_version"])
    network_configs = description["shapes"]
    # The detector and the landmark network are required, even if the description omits them.
    for filename in list_weight_files({"detector": {}, "network": {}} | network_configs):
        if compute_file_hash(directory / filename) != description["sha256"][filename]:
            raise UsageError(f"{directory / filename}: is damaged, or belongs to another model")
    model_hash = hashlib.sha256(description_json.encode()).hexdigest()[:16]
    crop_config = CropConfig(network_configs["network"]["crop_px"], **description["view"])
    thresholds = Thresholds(**{name: float(value) for name, value in description.get("thresholds", {}).items()})
    scheme = Scheme(**description["scheme"])
    return ModelBundle(directory, description["name"], model_hash, scheme, crop_config, network_configs, thresholds)


def _check_format_version(directory: Path, version: int) -> None:
    """Raise UsageError if the model in `directory` has a format `version` that cannot be read."""
    if version in range(MIN_FORMAT_VERSION, FORMAT_VERSION + 1):
        return
    remedy = "upgrade facetrail to read it" if version > FORMAT_VERSION else "it is too old, so retrain the model"
    raise UsageError(f"{directory}: has model format {version}; {remedy}")


def compute_file_hash(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
