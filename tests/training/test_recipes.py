"""Loading, inheritance and validation of recipes."""

import re
from dataclasses import replace

import pytest

from facetrail.core.errors import UsageError
from facetrail.model.bundle import find_model
from facetrail_train.cli import train
from facetrail_train.recipe import DataSettings, list_bundled_recipes, load_recipe
from support.commands import REPOSITORY_ROOT
from support.training import TINY_RECIPE


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "cause"),
    [
        ("candidates", "candidate", r"trees\.candidate"),
        ("faces = 300", "faces = 0", r"trees\.faces"),
        ("crop_px = 64", "crop_px = 70", r"network\.shape"),
        ("summary_channels", "summary", r"network\.shape"),
        ("seed = 3", "seed = 3\nextends = 'invalid.toml'", "extends itself"),
        ("[network]", "[teacher]\nunlabelled = { absent = 1 }\n[network]", "absent: is not a directory with images"),
        (
            "[network]",
            "[teacher]\nunlabelled = { '.' = 1 }\nbackbone = '/nowhere'\n[network]",
            "/nowhere: transformers can't",
        ),
        ("[network]", "[teacher]\nunlabelled = { '.' = 1 }\nways = { a = ['b'] }\n[network]", "must list each file"),
        ("validation_share", "occluders = ['.'], validation_share", "face.png: has no alpha"),
        ("ibug68", "wflw98", "no face has a label for right_jaw_0_of_16"),
    ],
)
def test_an_invalid_setting_is_rejected_before_training(data_directory, tmp_path, valid_text, invalid_text, cause):
    (tmp_path / "invalid.toml").write_text(TINY_RECIPE.replace(valid_text, invalid_text))
    with pytest.raises(UsageError, match=cause):
        train(data_directory, tmp_path / "model", str(tmp_path / "invalid.toml"))
    assert not (tmp_path / "model.checkpoints").exists()


def test_extending_a_recipe_overrides_only_the_given_keys():
    base_recipe = load_recipe("3dde-paper")
    expected_trees = replace(base_recipe.trees, start="posit", pose_noise_deg=None, least_gain=None)
    assert load_recipe("dcfe") == replace(base_recipe, name="dcfe", trees=expected_trees)


@pytest.mark.parametrize("recipe_name", ["default", "accurate"])
def test_bundled_models_match_their_recipes(recipe_name):
    recipe = load_recipe(recipe_name)
    model = find_model(recipe_name)
    sections = {"detector": recipe.detector, "network": recipe.network, "follower": recipe.follower}
    assert {key: settings.shape for key, settings in sections.items() if settings} == model.network_configs
    assert recipe.mirrored == model.crop_config.mirrored
    assert recipe.teacher.backbone == "facebook/dinov2-base"
    assert recipe.trees == load_recipe(f"refit-{recipe_name}").trees


@pytest.mark.parametrize("recipe_name", list_bundled_recipes())
def test_overriding_faces_drops_the_settings_that_name_other_files(tmp_path, recipe_name):
    """The section [teacher], `data.tree_faces`, `data.quality_faces` and `data.occluders` are not inherited."""
    (tmp_path / "custom.toml").write_text(f'extends = "{recipe_name}"\n[data.faces]\n"custom.json" = 1')
    base_recipe = load_recipe(recipe_name)
    expected_data = DataSettings({"custom.json": 1}, base_recipe.data.scenes, base_recipe.data.validation_share)
    assert load_recipe(str(tmp_path / "custom.toml")) == replace(base_recipe, teacher=None, data=expected_data)


def test_the_recipes_in_the_manual_load(tmp_path):
    fine_tune_path = tmp_path / "fine_tune.toml"
    teacher_path = tmp_path / "teacher.toml"
    blocks = re.findall(
        r"^```toml\n(.*?)^```", (REPOSITORY_ROOT / "docs/training.md").read_text(), re.DOTALL | re.MULTILINE
    )
    for path, text in zip((fine_tune_path, teacher_path), blocks, strict=True):
        path.write_text(text)
    assert load_recipe(str(fine_tune_path)).data.faces == {"my_faces.json": 1}
    recipe = load_recipe(str(teacher_path))
    assert (recipe.start_from, recipe.teacher.unlabelled, recipe.data.occluders) == (None, {"my_images": 1}, [])
