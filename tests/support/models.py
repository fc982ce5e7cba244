"""A model description without weights, for tests that load no network."""

from pathlib import Path

from facetrail.core.schemes import load_scheme
from facetrail.model.bundle import CropConfig, ModelBundle
from facetrail.model.thresholds import Thresholds

FAKE_MODEL = ModelBundle(Path("unused"), "fake", "0123", load_scheme("ibug68"), CropConfig(128), {}, Thresholds())
