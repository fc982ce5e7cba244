"""The steps from heatmaps to shapes (peaks, rigid pose, initial shape, regression trees) and their parameters."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from facetrail_kernels.device import Array, Device
from facetrail_kernels.peaks import find_peaks
from facetrail_kernels.pose import fit_pose, fit_pose_ransac
from facetrail_kernels.trees import Stage, apply_stage

# The fields of `Cascade` and `Stage` that are stored as float16.
HALF_PRECISION_FIELDS = ("threshold", "leaves", "mean_look")  # "mean_look" is the mean appearance vector
# The fields of `Cascade` that stay on the host.
HOST_FIELDS = ("pose_correction", "quality_weights")
# The fields of `Cascade` that are lists of stages, whose arrays are stored as "field/stage index/name".
STAGE_LIST_FIELDS = ("map_stages", "grey_stages")
# Limits the gain of a dark crop: it is added to the mean level, from 0 to 255, that the crop is divided by.
BRIGHTNESS_OFFSET = 5


def compute_gray_levels(device: Device, crops: Array) -> Array:
    """Return RGB `crops`, uint8 [N, S, S, 3], as float32 gray images [N, 1, S, S] whose centers average about 1."""
    gray_crops = crops[..., 1].astype(np.float32)  # green carries most of the luminance, and has the lowest noise
    border_px = gray_crops.shape[1] // 4
    gray_crops /= (
        gray_crops[:, border_px:-border_px, border_px:-border_px].mean((1, 2), keepdims=True) + BRIGHTNESS_OFFSET
    )
    return device.to_device(gray_crops[:, None])


def compute_blend_features(device: Device, centroids: Array, rigid_points: Array, visibility: Array) -> Array:
    """Return the features [N, 4 L + 1] from which `Cascade.blend` regresses the initial shapes.

    They are the heatmap `centroids` [N, L, 2] relative to the crop's center, the offsets from those to `rigid_points`
    [N, L, 2] weighted by 1 - `visibility` [N, L], and a bias. So the rigid face counts more for an occluded landmark.
    """
    face_count, landmark_count = visibility.shape
    offsets = device.xp.concatenate([centroids - 0.5, (rigid_points - centroids) * (1 - visibility[..., None])], 1)
    bias = device.xp.ones((face_count, 1), np.float32)
    return device.xp.concatenate([offsets.reshape(face_count, 4 * landmark_count), bias], 1)


@dataclass
class Cascade:
    """The learned parameters of a model that are not in its networks. The field names are keys in stored models."""

    face_mm: Array  # float32 [L, 3]: the 3D face model
    # int32 [Z, K]: RANSAC's subsets of landmarks. If Z is 0, POSIT is run on every landmark's highest peak instead.
    subsets: Array
    # float32 [terms * features, 3], on the host: maps an alignment's `pose_features` to a rotation vector. After the
    # first term, up to three more are weighted by the x, y and z of the line of sight in the head's axes.
    pose_correction: np.ndarray
    quality_weights: np.ndarray | None = None  # float32 [features], on the host: maps `quality_features` to a logit
    smoothing: Array = None  # float32 [m, M]: blurs and downsamples a heatmap along each axis before peak detection
    mean_shape: Array = None  # float32 [L, 2]: a fixed initial shape
    mean_look: Array = None  # float32 [D]: the mean appearance vector of all faces
    blend: Array = None  # float32 [4 L + 1, 2 L]: maps `compute_blend_features` to offsets of the heatmap centroids
    map_stages: list[Stage] = field(default_factory=list)  # the stages that sample the heatmaps
    grey_stages: list[Stage] = field(default_factory=list)  # the stages that sample the gray crop, which run last

    def fit_rigid_model(self, device: Device, heatmaps: Array) -> tuple[Array, Array, Array, Array]:
        """Find the peaks of `heatmaps` [N, L, M, M], and fit the 3D face model to them.

        Return the heatmap centroids [N, L, 2], the projected model [N, L, 2], its poses [N, 3, 4], and the height of
        each heatmap's highest peak [N, L].
        """
        with device.profile_step("peaks"):
            if self.smoothing is not None:
                heatmaps = self.smoothing @ heatmaps @ self.smoothing.T
            peaks, centroids = find_peaks(device, heatmaps)
        peak_heights = peaks[:, :, 0, 2]
        with device.profile_step("pose"):
            if len(self.subsets):
                poses, rigid_points = fit_pose_ransac(device, peaks, self.face_mm, self.subsets)
            else:
                weights = device.to_device(peak_heights > 0, np.float32)
                poses, rigid_points = fit_pose(device, device.to_device(peaks[:, :, 0, :2]), weights, self.face_mm)
        return centroids, rigid_points, poses, peak_heights

    def initialize_shapes(self, device: Device, centroids: Array, rigid_points: Array, visibility: Array) -> Array:
        """Return the shapes [N, L, 3] that the trees start from, with the network's `visibility` [N, L].

        The points are `mean_shape` if it is set, else the heatmap `centroids` [N, L, 2] corrected by `blend` if that is
        set, and else the projected face model `rigid_points` [N, L, 2].
        """
        if self.mean_shape is not None:
            points = device.xp.broadcast_to(self.mean_shape, rigid_points.shape)
        elif self.blend is not None:
            offsets = compute_blend_features(device, centroids, rigid_points, visibility) @ self.blend
            points = centroids + offsets.reshape(centroids.shape)
        else:
            points = rigid_points
        return device.to_device(device.xp.concatenate([points, visibility[..., None]], 2))

    def predict_shapes(self, device: Device, crops: Array, heatmaps: Array, visibility: Array) -> tuple[Array, Array]:
        """Run all steps on `crops`, uint8 [N, S, S, 3], and their `heatmaps` [N, L, M, M] and `visibility` [N, L].

        Return the final shapes [N, L, 3], and the height of each heatmap's highest peak [N, L].
        """
        centroids, rigid_points, _, peak_heights = self.fit_rigid_model(device, heatmaps)
        with device.profile_step("trees"):
            shapes = self.initialize_shapes(device, centroids, rigid_points, visibility)
            for stage in self.map_stages:
                shapes = apply_stage(device, heatmaps, shapes, stage)
            if self.grey_stages:
                gray_crops = compute_gray_levels(device, crops)
                for stage in self.grey_stages:
                    shapes = apply_stage(device, gray_crops, shapes, stage)
        return shapes, peak_heights

    def make_centroid_baseline(self) -> Cascade:
        """Return a copy for the CPU whose landmarks are the heatmap centroids: the network's result without trees."""
        landmark_count = len(self.face_mm)
        zero_blend = np.zeros((4 * landmark_count + 1, 2 * landmark_count), np.float32)
        return replace(self, mean_shape=None, blend=zero_blend, map_stages=[], grey_stages=[])

    def save(self, path: Path) -> None:
        """Write this cascade, whose arrays must be on the host, to the safetensors file `path`."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        for list_name in STAGE_LIST_FIELDS:
            for stage_index, stage in enumerate(getattr(self, list_name)):
                arrays |= {f"{list_name}/{stage_index}/{name}": array for name, array in stage._asdict().items()}
        for name, array in arrays.items():
            if name.endswith(HALF_PRECISION_FIELDS):
                arrays[name] = array.astype(np.float16)
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)

    @staticmethod
    def load(path: Path, device: Device) -> Cascade:
        """Return the cascade in the safetensors file `path`, with float32 and int32 arrays on `device`."""
        stored_arrays = load_file(path)
        fields: dict[str, Any] = {}
        for name, array in stored_arrays.items():
            if name in HOST_FIELDS:
                fields[name] = array
            else:
                fields[name] = device.to_device(array, np.float32 if array.dtype.kind == "f" else np.int32)
        for list_name in STAGE_LIST_FIELDS:
            stage_count = len([name for name in stored_arrays if name.startswith(list_name)]) // len(Stage._fields)
            fields[list_name] = [
                Stage(*(fields.pop(f"{list_name}/{stage_index}/{name}") for name in Stage._fields))
                for stage_index in range(stage_count)
            ]
        return Cascade(**fields)
