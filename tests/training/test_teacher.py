"""The teacher network and its pseudo-labels."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from facetrail.core.errors import UsageError
from facetrail.core.roi_geometry import transform_points
from facetrail.core.types import BOX_DTYPE
from facetrail.engine.pipeline import Pipeline
from facetrail.model.bundle import find_model
from facetrail.model.landmark_network import build_landmark_network
from facetrail_train.data.labels import read_faces, read_rgb
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import get_training_device
from facetrail_train.recipe import DataSettings, TeacherSettings, load_recipe
from facetrail_train.settings import Augmentation, Schedule
from facetrail_train.teacher import pseudo_labels
from facetrail_train.teacher.network import TeacherNetwork, load_backbone
from facetrail_train.train_model import train_model
from support.astronaut import PHOTO, compute_pipeline_rows, render_astronaut
from support.training import DEFAULT_MODEL, write_backbone

DEFAULT_PIPELINE = Pipeline(DEFAULT_MODEL, "cpu")


class FakeTeacher(torch.nn.Module):
    """The bundled landmark network as a teacher. Its second protocol's heatmaps are shifted down by one cell."""

    def __init__(self):
        super().__init__()
        self.network = build_landmark_network(len(DEFAULT_MODEL.scheme), **DEFAULT_MODEL.network_configs["network"])
        self.network.load_state_dict(load_file(DEFAULT_MODEL.path / "network.safetensors"))
        self.apply_heads = self.network.eval().to(get_training_device()).apply_heads

    def extract_features(self, crops, protocol_indices):
        """Return the network's logits, shifted by the first crop's protocol index, and its pooled features."""
        logits, summary = self.network.extract_features(crops)
        return logits.roll(int(protocol_indices[0]), 2), summary


def label_images(directory, images, **teacher_settings):
    """Write RGB `images` to `directory`, None as an unreadable file, and return their labels by `FakeTeacher`."""
    paths = [directory / f"{i}.png" for i in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        if image is None:
            path.write_text("text")
        else:
            cv2.imwrite(str(path), image[..., ::-1])
    labeler = pseudo_labels.PseudoLabeler(
        FakeTeacher(),
        TeacherSettings({".": 1}, crop_px=128, **teacher_settings),
        DEFAULT_PIPELINE.backend.detector,
        DEFAULT_PIPELINE.aligner.cascade.make_centroid_baseline(),
        DEFAULT_MODEL.scheme,
    )
    labeler.write_labels("images", paths, directory / "labels.json")
    return read_faces(directory / "labels.json", DEFAULT_MODEL.scheme)


def test_each_face_is_saved_as_a_crop_with_pseudo_labels(tmp_path, capsys):
    large_image = render_astronaut((900, 700), 5, 20, (2000, 1500))[0]
    two_face_image = np.hstack([render_astronaut()[0]] * 2)
    labels = label_images(tmp_path, [large_image, PHOTO[280:], None, two_face_image])
    assert len(labels) == 3
    assert labels.is_pseudo_labeled.all()
    coco = json.loads((tmp_path / "labels.json").read_text())
    assert [image["source"] for image in coco["images"]] == ["0.png", "3.png", "3.png"]
    assert "2.png: " in capsys.readouterr().err
    for path, points_px in zip(labels.paths, labels.points_px, strict=True):
        rgb = read_rgb(path)
        rows = compute_pipeline_rows(DEFAULT_PIPELINE, [rgb], track=False)
        assert max(rgb.shape) <= 515
        assert np.abs(np.vstack([rows.points_px[0], rows.pupils_px[0]]) - points_px).mean() < 0.004 * len(rgb)


def test_faces_that_disagree_with_their_flipped_alignment_are_excluded(tmp_path):
    degraded_image = cv2.GaussianBlur(render_astronaut()[0], (0, 0), 2)
    degraded_image[125:, 100:170] = 30
    assert len(label_images(tmp_path, [render_astronaut()[0], degraded_image], most_doubt=1)) == 2
    assert len(label_images(tmp_path, [render_astronaut()[0], degraded_image], most_doubt=0.0055)) == 1
    (tmp_path / "labels.json").unlink()
    with pytest.raises(UsageError, match="none of the 1 detected faces"):
        label_images(tmp_path, [degraded_image], most_doubt=0.0055)
    assert not (tmp_path / "labels.json").exists()


@pytest.mark.parametrize(("yaw_range_deg", "expected_shift"), [((20, 55), 0), ((-9, -1), 1 / 32)])
def test_faces_with_a_large_yaw_use_the_profile_protocol(tmp_path, monkeypatch, yaw_range_deg, expected_shift):
    monkeypatch.setattr(pseudo_labels, "PROFILE_YAW_RANGE_DEG", yaw_range_deg)
    unblended_px = label_images(tmp_path, [render_astronaut()[0]]).points_px
    blended_px = label_images(tmp_path, [render_astronaut()[0]], ways={"a": [], "b": []}, profile_way="b").points_px
    roi_side_px = 1.25 * np.ptp(unblended_px[..., 1])
    assert (blended_px - unblended_px)[..., 1].mean() / roi_side_px == pytest.approx(expected_shift, abs=0.004)


def test_a_protocol_uses_another_head_for_points_that_it_does_not_label(tmp_path):
    settings = TeacherSettings({".": 1}, backbone=str(write_backbone(tmp_path)), crop_px=32, channels=8)
    teacher = TeacherNetwork(settings, np.array([[True, False], [True, True]])).eval()
    torch.nn.init.normal_(teacher.own)
    crops = torch.from_numpy(PHOTO[None, :32, :32]).expand(2, -1, -1, -1)
    first_logits, second_logits = teacher.extract_features(crops, torch.arange(2))[0]
    assert not torch.allclose(first_logits[0], second_logits[0], atol=1e-5)
    assert torch.allclose(first_logits[1], second_logits[1], atol=1e-5)


def test_a_backbone_is_loaded_by_its_name():
    try:
        backbone = load_backbone(TeacherSettings({".": 1}, backbone="facebook/dinov2-small", layers=2))
    except UsageError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"Hugging Face is unreachable: {error}")
    [_, tokens] = backbone(torch.zeros(1, 3, 56, 56)).feature_maps
    assert (tokens.shape, backbone.use_kernels) == ((1, 384, 4, 4), False)
    assert backbone.embeddings.cls_token.std().item() != pytest.approx(0.02, rel=0.2)  # that of random initialization


def test_a_recipe_with_a_teacher_trains_resumes_and_writes_reusable_labels(data_directory, tmp_path):
    copied_directory = shutil.copytree(data_directory, tmp_path / "data")
    (copied_directory / "unlabeled").mkdir()
    for i in range(4):
        cv2.imwrite(str(copied_directory / f"unlabeled/{i}.jpg"), render_astronaut(scale=0.8 + i / 10)[0][..., ::-1])
    teacher = TeacherSettings(
        unlabelled={"unlabeled": 1},
        labelled_share=0,
        backbone=str(write_backbone(tmp_path)),
        crop_px=48,
        channels=24,
        schedule=Schedule(300, 8, 0.01),
        backbone_rate_share=0.3,
        augmentation=Augmentation(rough_share=0.2, occluded_share=0, degraded_share=0),
        most_doubt=0.05,
    )
    recipe = load_recipe(str(data_directory / "tiny.toml"))
    trees = replace(recipe.trees, faces=100, starts=1, start="blend", pattern_radii=[])
    recipe = replace(recipe, start_from="default", detector=None, follower=None, teacher=teacher, trees=trees)
    train_model(recipe, copied_directory, tmp_path / "model", tmp_path / "checkpoints")
    model = find_model(str(tmp_path / "model"))
    image, affine = render_astronaut((150, 110), 1.1, 5)
    true_px = transform_points(affine, compute_pipeline_rows(DEFAULT_PIPELINE, [PHOTO[:300]]).points_px[0])
    boxes = np.array([(0, 0, (95, 40, 110, 130))], BOX_DTYPE)
    [predicted_px] = compute_pipeline_rows(Pipeline(model, "cpu"), [image], boxes=boxes).points_px
    assert np.linalg.norm(predicted_px - true_px, axis=1).mean() < 4

    shutil.rmtree(tmp_path / "backbone")
    train_model(recipe, copied_directory, tmp_path / "resumed", tmp_path / "checkpoints")
    assert find_model(str(tmp_path / "resumed")).hash == model.hash

    [label_path] = tmp_path.glob("checkpoints/labels/*.json")
    data_settings = DataSettings({"faces.json": 1, str(label_path): 3}, ["scenes.json"], 0)
    dataset = TrainingDataset(replace(recipe, teacher=None, data=data_settings), copied_directory)
    assert dataset.labels.is_pseudo_labeled.tolist() == [False] + [True] * 4
    assert dataset.compute_sampling_probabilities() == pytest.approx([1 / 4] + [3 / 16] * 4)
