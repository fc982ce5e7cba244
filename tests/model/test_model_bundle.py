"""The bundled models are small, and an invalid model directory is rejected."""

import shutil

import pytest

from facetrail.core.errors import UsageError
from facetrail.model.bundle import BUNDLED_MODELS_DIRECTORY, find_model


def test_the_bundled_models_are_within_their_size_limits():
    assert sum(path.stat().st_size for path in find_model("default").path.iterdir()) <= 12_000_000
    assert sum(path.stat().st_size for path in BUNDLED_MODELS_DIRECTORY.rglob("*")) <= 40_000_000


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("network.onnx", "x", "network.onnx: is damaged"),
        ("model.json", '{"format_version": 99}', "has model format 99; upgrade"),
        ("model.json", '{"format_version": 2}', "has model format 2; it is too old"),
        ("model.json", "{", "not a model's description"),
    ],
)
def test_an_invalid_model_is_rejected_with_the_cause(tmp_path, filename, content, expected_message):
    model_directory = shutil.copytree(find_model("default").path, tmp_path / "model")
    (model_directory / filename).write_text(content)
    with pytest.raises(UsageError, match=expected_message):
        find_model(str(model_directory))
