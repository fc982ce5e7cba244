"""Sampling and augmentation of face crops."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from facetrail.core.roi_geometry import compute_crop_to_image
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.model.bundle import CropConfig
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import CPU
from facetrail_train.augment.degrade import add_compression_artifacts, apply_to_random_subset
from facetrail_train.augment.occluders import OccluderLibrary
from facetrail_train.augment.sampling import WeightedSampler
from facetrail_train.augment.squeeze import squeeze_vertically
from facetrail_train.data.prepared_faces import PreparedFaces, compute_rarity_weights
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import copy_to_device, seed_generators
from facetrail_train.recipe import load_recipe
from facetrail_train.settings import NO_AUGMENTATION, Augmentation
from support.astronaut import PHOTO
from support.training import DEFAULT_MODEL


@pytest.fixture
def tiny_dataset(data_directory):
    """The tiny dataset, with torch's generators seeded."""
    seed_generators(0)
    return TrainingDataset(load_recipe(str(data_directory / "tiny.toml")), data_directory)


def make_float_tensor(values):
    """Return `values` as a float32 tensor on the training device."""
    return copy_to_device(values, torch.float32)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_training_crops_match_inference_crops_on_a_gpu_or_cpu(tiny_dataset, channel_count):
    matrices = compute_crop_to_image(tiny_dataset.faces.rois * [1, 1, 2, 1] + [0, 0, 0, 0.4], 64)
    image_indices = copy_to_device(tiny_dataset.faces.image_indices)
    actual = tiny_dataset.images.extract_crops(image_indices, copy_to_device(matrices), 64, channel_count)
    expected = crop_frames(CPU, tiny_dataset.get_frames([0]), matrices, 64, 64, luma_only=channel_count == 1)
    np.testing.assert_allclose(actual.permute(0, 2, 3, 1).cpu(), expected, atol=1)


def test_labels_match_their_crops_after_rotation_flip_and_degradation(tiny_dataset):
    augmentation = Augmentation(rough_share=0.2, occluded_share=0)
    samples = tiny_dataset.sampler.sample_host_batch(np.zeros(32, int), DEFAULT_MODEL.crop_config, augmentation)
    aligner = Pipeline(DEFAULT_MODEL, "cpu").aligner
    predicted_px = Scheduler(aligner.backend).run_task(aligner.align_crops(samples.crops))["points_px"][:, :68]
    errors_px = np.linalg.norm(predicted_px - samples.points_px, axis=2).mean(1)
    assert np.median(errors_px) < 1.6
    assert errors_px.max() < 6
    assert samples.points_px[:, 30].std(0).min() > 2


@pytest.mark.parametrize("occluder_kind", ["natural", "rectangles"])
def test_points_under_an_occluder_are_labeled_occluded(tiny_dataset, occluder_kind):
    occlusion_only = replace(NO_AUGMENTATION, occluded_share=1, occluders=occluder_kind)
    flip_only = replace(occlusion_only, occluded_share=0, uniform=True)
    samples = tiny_dataset.sampler.sample_host_batch(np.zeros(64, int), CropConfig(64), occlusion_only)
    references = tiny_dataset.sampler.sample_host_batch(np.zeros(64, int), CropConfig(64), flip_only)
    same_flip_indices = np.abs(samples.points_px[:, None] - references.points_px).mean((2, 3)).argmin(1)
    differences = np.abs(samples.crops.astype(int) - references.crops[same_flip_indices]).max(3)
    x, y = samples.points_px[:, 17:].round().astype(int).transpose(2, 0, 1)
    point_differences = differences[np.arange(64)[:, None], y, x]
    is_occluded = samples.visibility[:, 17:] == 0
    assert 0.05 < is_occluded.mean() < 0.6
    assert (point_differences[is_occluded] > 0).mean() > 0.99
    assert (point_differences[~is_occluded] > 40).mean() < 0.02


@pytest.mark.parametrize(("fraction", "batch_size"), [(0.08, 2), (0.3, 5), (1, 3)])
def test_an_effect_is_applied_to_its_fraction_at_any_batch_size(fraction, batch_size):
    seed_generators(0)
    application_counts = copy_to_device(np.zeros(batch_size))
    for _ in range(1500):
        apply_to_random_subset(application_counts, fraction, lambda rows: rows + 1)
    np.testing.assert_allclose(application_counts.cpu() / 1500, fraction, atol=0.03)


def test_weighted_sampler_follows_its_weights():
    seed_generators(0)
    sample_indices = WeightedSampler(np.array([0, 1, 0, 3, 0])).sample_indices(4000).cpu()
    frequencies = np.bincount(sample_indices, minlength=5) / 4000
    assert frequencies[::2].tolist() == [0, 0, 0]
    assert frequencies[1] == pytest.approx(0.25, abs=0.02)


def test_compression_is_about_as_lossy_as_jpeg():
    seed_generators(0)
    gray = cv2.cvtColor(PHOTO[50:174, 160:284], cv2.COLOR_RGB2GRAY)
    images = make_float_tensor(gray).expand(16, 1, -1, -1)
    errors = (add_compression_artifacts(images) - images).abs().mean((1, 2, 3))

    def compute_jpeg_error(jpeg_quality):
        _, jpeg_bytes = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
        return np.abs(cv2.imdecode(jpeg_bytes, cv2.IMREAD_GRAYSCALE) - gray.astype(int)).mean()

    assert compute_jpeg_error(90) < errors.min() < errors.max() < compute_jpeg_error(20)


@pytest.mark.parametrize("strength", [-0.3, 2.0])
def test_squeezing_moves_points_with_their_pixels(strength):
    row_index_image = make_float_tensor(range(64))[:, None].expand(1, 1, 64, 64)
    warped_images, warped_points_px = squeeze_vertically(
        row_index_image,
        points_px=make_float_tensor([[[30, 27], [32, 34], [5, 60]]]),
        centers_px=make_float_tensor([[[32, 30]]]),
        sigmas_px=make_float_tensor([[8, 4]]),
        strength=make_float_tensor([strength]),
    )
    [[image]] = warped_images.cpu().numpy()
    [points_px] = warped_points_px.cpu().numpy()
    source_rows = [np.interp(y, np.arange(64), image[:, round(x)]) for x, y in points_px]
    assert source_rows == pytest.approx([27, 34, 60], abs=0.15)
    assert np.sign(7 - np.ptp(points_px[:2, 1])) == np.sign(strength)


def test_user_occluders_are_sampled_half_of_the_time_and_keep_their_shape(tmp_path):
    bgra = np.full((40, 40, 4), (255, 0, 0, 0), np.uint8)  # a transparent blue, which must not appear
    bgra[:, 10:30] = 0, 255, 0, 255
    cv2.imwrite(str(tmp_path / "bar.png"), bgra)
    seed_generators(0)
    black_images = make_float_tensor(np.zeros((200, 3, 64, 64)))
    centers_px = make_float_tensor([[32, 32]] * 200)
    sides_px = make_float_tensor([48] * 200)
    images, alpha = OccluderLibrary([PHOTO], [tmp_path]).paste_occluders(black_images, centers_px, sides_px)
    has_user_occluder = (images[:, [0, 2]].amax((1, 2, 3)) == 0) & (images[:, 1].amax((1, 2)) > 150)
    assert has_user_occluder.float().mean().item() == pytest.approx(0.5, abs=0.1)
    np.testing.assert_allclose(alpha[has_user_occluder].sum((1, 2, 3)).cpu(), (0.8 * 48) ** 2 / 2, rtol=0.05)


def test_rare_faces_have_higher_sampling_weights(tiny_dataset):
    faces = PreparedFaces(*(column[[0] * 9] for column in tiny_dataset.faces))
    faces.points_px[0, 36:48, 1] = faces.points_px[0, 36, 1]  # closed eyes
    faces.points_px[1, 55:60, 1] += 15  # an open mouth
    faces.rotations[2] = [[0, 0, 1], [0, 1, 0], [-1, 0, 0]]  # a profile
    faces.visibility[3, 48:] = 0  # an occluded mouth
    assert compute_rarity_weights(faces, tiny_dataset.scheme).tolist() == [4, 2, 2.5, 2, *[1] * 5]
