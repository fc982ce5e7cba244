"""The layout of the checkpoint directory, and the check that it belongs to a recipe."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail_train.recipe import Recipe

STAGING_DIRECTORY_NAME = "model"  # Holds the model's files until all of them are complete.
# These may change when training is resumed: they have no checkpoint, or one that is named by their hash.
# "follower" is the tracking network.
MUTABLE_RECIPE_KEYS = "name", "trees", "follower", "mirrored", "quality_samples"


def prepare_checkpoint_directory(
    checkpoint_directory: Path, recipe: Recipe, parent_hash: str | None, label_hash: str
) -> None:
    """Create `checkpoint_directory` with its staging directory, and write its fingerprint to recipe.json.

    The fingerprint is `recipe` without `MUTABLE_RECIPE_KEYS`, `parent_hash` and `label_hash`. Raises UsageError if the
    stored one differs, since resuming from its checkpoints would give the wrong weights.
    """
    settings = {key: value for key, value in asdict(recipe).items() if key not in MUTABLE_RECIPE_KEYS}
    fingerprint = json.dumps(settings | {"start_from": parent_hash, "labels": label_hash}, indent=1)
    fingerprint_path = checkpoint_directory / "recipe.json"
    if fingerprint_path.exists() and fingerprint_path.read_text() != fingerprint:
        raise UsageError(
            f"{checkpoint_directory}: has checkpoints of other settings or labels; delete it or set --checkpoints"
        )
    (checkpoint_directory / STAGING_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    fingerprint_path.write_text(fingerprint)


def get_checkpoint_path(checkpoint_directory: Path, network_name: str, recipe: Recipe) -> Path:
    """Return the path of the checkpoint of `network_name` in `checkpoint_directory`.

    That of the tracking network, "follower", includes a hash of its settings `recipe.follower`.
    """
    if network_name != "follower":
        return checkpoint_directory / f"{network_name}.safetensors"
    # The hash is part of stored file names, and is defined with `Network` as the name of the class.
    settings_repr = "Network" + repr(recipe.follower).removeprefix(type(recipe.follower).__name__)
    return (
        checkpoint_directory / f"{network_name}-{hashlib.sha256(settings_repr.encode()).hexdigest()[:12]}.safetensors"
    )


def get_pseudo_label_paths(checkpoint_directory: Path, image_directory_names: Iterable[str]) -> dict[str, Path]:
    """Return the path of the teacher's label file for each of `image_directory_names`."""
    label_paths = {}
    for file_number, directory_name in enumerate(image_directory_names, 1):
        sanitized_name = re.sub(r"\W+", "_", directory_name).strip("_")
        label_paths[directory_name] = checkpoint_directory / f"labels/{file_number}_{sanitized_name}.json"
    return label_paths
