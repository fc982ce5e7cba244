"""Reads and validates labeled faces and scenes."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facetrail.core.errors import UsageError
from facetrail.core.extensions import IMAGE_EXTENSIONS
from facetrail.core.schemes import PUPIL_NAMES, Scheme, list_bundled_schemes, load_scheme
from facetrail.runner.inputs import InputFiles
from facetrail.video.yuv import convert_to_8_bits
from facetrail_train.progress import log_message

MIN_POINT_COUNT = 4  # Fewer labeled points do not determine a pose.
MIN_EXTENT_PX = 4  # Labels with a smaller extent are probably in normalized coordinates, not in pixels.


@dataclass
class LabeledFaces:
    """The labels of N faces. NaN marks a value that is not labeled."""

    paths: np.ndarray  # object [N]: the path of each face's image
    points_px: np.ndarray  # float32 [N, L, 2]
    visibility: np.ndarray  # float32 [N, L]: 1 if visible, 0 if occluded
    pose_deg: np.ndarray  # float32 [N, 3]: pitch, yaw, roll
    is_pseudo_labeled: np.ndarray  # bool [N]: whether a model labeled the face

    def __len__(self) -> int:
        return len(self.paths)

    def select_faces(self, indices: np.ndarray) -> LabeledFaces:
        """Return the labels of the faces `indices`."""
        return LabeledFaces(*(getattr(self, field.name)[indices] for field in fields(self)))

    @classmethod
    def concatenate(cls, sources: Sequence[LabeledFaces]) -> LabeledFaces:
        """Return the faces of all `sources`, in order."""
        return cls(*(np.concatenate([getattr(source, field.name) for source in sources]) for field in fields(cls)))


@dataclass
class Scene:
    """An image with a box for each of its K faces."""

    path: Path
    rgb: np.ndarray  # uint8 [H, W, 3]
    boxes_px: np.ndarray  # float32 [K, 4]: left, top, width, height
    is_ignored: np.ndarray  # bool [K]


def _decode_image(path: Path, imread_flags: int) -> np.ndarray:
    """Return the image at `path`, decoded with OpenCV's `imread_flags`, or raise UsageError."""
    try:
        encoded_bytes = np.fromfile(path, np.uint8)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    image = cv2.imdecode(encoded_bytes, imread_flags) if encoded_bytes.size else None
    if image is None:
        raise UsageError(f"{path}: can't be decoded as an image")
    return image


def read_rgb(path: Path) -> np.ndarray:
    """Return the image at `path` as uint8 RGB [H, W, 3], or raise UsageError if it can't be read or decoded."""
    return _decode_image(path, cv2.IMREAD_COLOR_RGB)


def read_rgba(path: Path) -> np.ndarray:
    """Return the image at `path` as uint8 RGBA [H, W, 4], or raise UsageError if it has no alpha channel."""
    bgra = _decode_image(path, cv2.IMREAD_UNCHANGED)
    if bgra.shape[2:] != (4,):
        raise UsageError(f"{path}: has no alpha channel, which an occluder needs")
    return convert_to_8_bits(bgra[..., [2, 1, 0, 3]])


def list_images(directory: Path) -> list[Path]:
    """Return the paths of the images below `directory`, or raise UsageError if there are none."""
    paths = []
    if directory.is_dir():
        paths = [path for path, _ in InputFiles([directory]).named_paths if path.suffix.lower() in IMAGE_EXTENSIONS]
    if not paths:
        raise UsageError(f"{directory}: is not a directory with images")
    return paths


def _read_coco(path: Path) -> tuple[dict[str, Any], dict[int, Path]]:
    """Return the parsed COCO file at `path` and its image paths by id, or raise UsageError if it is invalid."""
    try:
        coco = json.loads(path.read_bytes())
        image_paths = {image["id"]: path.parent / image["file_name"].replace("\\", "/") for image in coco["images"]}
        unknown_ids = {annotation["image_id"] for annotation in coco["annotations"]} - image_paths.keys()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except KeyError as error:
        raise UsageError(f"{path}: not a COCO file, since {error} is missing") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: not a COCO file ({error})") from error
    if len(image_paths) < len(coco["images"]):
        raise UsageError(f"{path}: two of its images have the same id")
    if unknown_ids:
        raise UsageError(f"{path}: an annotation refers to image {min(unknown_ids, key=str)}, which is not listed")
    for image_path in image_paths.values():
        if not image_path.is_file():
            raise UsageError(f"{path}: its image {image_path} is missing")
    return coco, image_paths


def _get_number_list(path: Path, annotation: dict[str, Any], key: str) -> list[float]:
    """Return `annotation[key]`, or [] if absent. Raise UsageError, naming `path`, unless all are finite numbers."""
    values = annotation.get(key) or []
    if not isinstance(values, list) or not all(
        isinstance(value, int | float) and math.isfinite(value) for value in values
    ):
        raise UsageError(f"{path}: the {key} of annotation {annotation.get('id')} must be a flat list of numbers")
    return values


def read_scenes(path: Path) -> list[Scene]:
    """Return a scene for each image of the COCO file at `path`. `iscrowd` marks a face to ignore.

    Raises UsageError if the file is invalid.
    """
    coco, image_paths = _read_coco(path)
    rows_by_image: dict[int, list[list[float]]] = {image_id: [] for image_id in image_paths}
    for annotation in coco["annotations"]:
        box_px = _get_number_list(path, annotation, "bbox")
        if len(box_px) != 4 or min(box_px[2:]) < 0:
            raise UsageError(f"{path}: annotation {annotation.get('id')} has no bbox of left, top, width and height")
        rows_by_image[annotation["image_id"]].append([*box_px, bool(annotation.get("iscrowd"))])
    scenes = []
    for image_id, image_path in image_paths.items():
        box_rows = np.array(rows_by_image[image_id], np.float32).reshape(-1, 5)
        scenes.append(Scene(image_path, read_rgb(image_path), box_rows[:, :4], box_rows[:, 4] > 0))
    return scenes


def _validate_face_annotation(path: Path, annotation: dict[str, Any], expected_value_count: int) -> None:
    """Raise UsageError, naming `path`, unless `annotation` is a valid face.

    `keypoints` must have `expected_value_count` values: x, y and a flag (0 unlabeled, 1 occluded, 2 visible) per point.
    The optional `self_occluded` has point indices, `pitch_yaw_roll_deg` 3 values and `pupils` 4.
    """
    keypoints = _get_number_list(path, annotation, "keypoints")
    message_prefix = f"{path}: annotation {annotation.get('id')}"
    point_count = expected_value_count // 3
    if not keypoints or len(keypoints) % 3 or len(keypoints) != expected_value_count:
        raise UsageError(
            f"{message_prefix} has {len(keypoints)} keypoint numbers; each face needs x, y and a flag per point, "
            "and the same point count as the first annotation"
        )
    if not set(keypoints[2::3]) <= {0, 1, 2}:
        raise UsageError(f"{message_prefix} has a keypoint flag that is not 0, 1 or 2")
    if not set(_get_number_list(path, annotation, "self_occluded")) <= set(range(point_count)):
        raise UsageError(f"{message_prefix} has a self_occluded point that is not from 0 to {point_count - 1}")
    if len(_get_number_list(path, annotation, "pitch_yaw_roll_deg")) not in (0, 3):
        raise UsageError(f"{message_prefix} needs three angles in pitch_yaw_roll_deg")
    if len(_get_number_list(path, annotation, "pupils")) not in (0, 4):
        raise UsageError(f"{message_prefix} needs x and y of the right and the left pupil in pupils")


def _read_coco_faces(path: Path) -> LabeledFaces:
    """Return the faces of a COCO keypoints file, with the two pupils appended to their points.

    Raises UsageError if the file is invalid.
    """
    coco, image_paths = _read_coco(path)
    annotations = coco["annotations"]
    if not annotations:
        raise UsageError(f"{path}: has no annotations")
    value_count = len(_get_number_list(path, annotations[0], "keypoints"))
    for annotation in annotations:
        _validate_face_annotation(path, annotation, value_count)
    keypoints = np.array([face["keypoints"] for face in annotations], np.float32).reshape(len(annotations), -1, 3)
    pupils_px = np.array([face.get("pupils") or [np.nan] * 4 for face in annotations], np.float32).reshape(-1, 2, 2)
    pose_deg = np.array([face.get("pitch_yaw_roll_deg") or [np.nan] * 3 for face in annotations], np.float32)
    visibility_flags = keypoints[..., 2]
    metadata = coco["info"] if isinstance(coco.get("info"), dict) else {}
    visibility = np.full(visibility_flags.shape, np.nan, np.float32)
    if metadata.get("occlusion_labelled", (visibility_flags == 1).any()):
        visibility[visibility_flags > 0] = visibility_flags[visibility_flags > 0] == 2
    for face_visibility, annotation in zip(visibility, annotations, strict=True):
        face_visibility[np.array(annotation.get("self_occluded") or [], int)] = 0
    return LabeledFaces(
        paths=np.array([image_paths[annotation["image_id"]] for annotation in annotations], object),
        points_px=np.hstack([np.where(visibility_flags[..., None] > 0, keypoints[..., :2], np.nan), pupils_px]),
        visibility=np.pad(visibility, [(0, 0), (0, len(PUPIL_NAMES))], constant_values=np.nan),
        pose_deg=pose_deg,
        is_pseudo_labeled=np.full(len(annotations), metadata.get("labelled_by") == "model"),
    )


def _read_pts(path: Path) -> np.ndarray:
    """Return the points [L, 2] of an iBUG .pts file, converted from one-based to zero-based coordinates.

    Raises UsageError if the file is invalid.
    """
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")  # UTF-8 or UTF-16, with or without a BOM
    match = re.search(r"n_points\s*:\s*(\d+)\s*\{([^}]*)\}", text)
    if not match:
        raise UsageError(f"{path}: needs n_points, and then the points between {{ and }}")
    point_count, coordinate_text = match.groups()
    try:
        return np.array(coordinate_text.split(), np.float32).reshape(int(point_count), 2) - 1
    except ValueError as error:
        raise UsageError(f"{path}: does not contain the {point_count} pairs of numbers of its n_points") from error


def _read_pts_faces(directory: Path) -> LabeledFaces:
    """Return a face for each .pts file below `directory`, with two unlabeled pupils appended to its points.

    Raises UsageError if there is no .pts file, or one is invalid, has no image or has a different point count.
    """
    paths = sorted(path for path in directory.rglob("*") if not path.name.startswith("."))
    image_paths = {path.with_suffix(""): path for path in paths if path.suffix.lower() in IMAGE_EXTENSIONS}
    points_by_path = {path: _read_pts(path) for path in paths if path.suffix.lower() == ".pts"}
    if not points_by_path:
        raise UsageError(f"{directory}: has no .pts files")
    point_count = len(next(iter(points_by_path.values())))
    for path, file_points_px in points_by_path.items():
        if path.with_suffix("") not in image_paths:
            raise UsageError(f"{path}: has no image of the same name")
        if len(file_points_px) != point_count:
            raise UsageError(
                f"{path}: has {len(file_points_px)} points, and the directory's first file has {point_count}"
            )
    points_px = np.stack(list(points_by_path.values()))
    face_count = len(points_px)
    return LabeledFaces(
        paths=np.array([image_paths[path.with_suffix("")] for path in points_by_path], object),
        points_px=np.pad(points_px, [(0, 0), (0, len(PUPIL_NAMES)), (0, 0)], constant_values=np.nan),
        visibility=np.full((face_count, point_count + len(PUPIL_NAMES)), np.nan, np.float32),
        pose_deg=np.full((face_count, 3), np.nan, np.float32),
        is_pseudo_labeled=np.zeros(face_count, bool),
    )


def merge_on_common_points(sources: Sequence[LabeledFaces]) -> LabeledFaces:
    """Return the faces of all `sources`, with NaN for every point that one of the sources never labels."""
    is_common = np.all([np.isfinite(source.points_px[..., 0]).any(0) for source in sources], 0)
    labels = LabeledFaces.concatenate(sources)
    if len(sources) > 1:
        labels.points_px[:, ~is_common] = np.nan
        labels.visibility[:, ~is_common] = np.nan
    return labels


def read_faces(path: Path, scheme: Scheme) -> LabeledFaces:
    """Return the faces of a COCO keypoints file or a directory of iBUG .pts files, with the points of `scheme`.

    Labels of another scheme supply the points of the same name. A face whose labeled rigid points are fewer than
    `MIN_POINT_COUNT` or span less than `MIN_EXTENT_PX` is logged and skipped. Raises UsageError if the labels are
    invalid, no scheme has their point count, or every face is skipped.
    """
    labels = _read_pts_faces(path) if path.is_dir() else _read_coco_faces(path)
    point_count = labels.points_px.shape[1] - len(PUPIL_NAMES)
    known_schemes = [scheme, *map(load_scheme, list_bundled_schemes())]
    source_scheme = next((candidate for candidate in known_schemes if candidate.landmark_count == point_count), None)
    if source_scheme is None:
        raise UsageError(f"{path}: has {point_count} points per face, and no known scheme has that many")
    source_names = source_scheme.points[:point_count] + PUPIL_NAMES
    source_indices = np.array([source_names.index(name) if name in source_names else -1 for name in scheme.points])
    points_px = labels.points_px[:, source_indices]
    points_px[:, source_indices < 0] = np.nan
    visibility = labels.visibility[:, source_indices]
    visibility[:, source_indices < 0] = np.nan
    rigid_px = points_px[:, scheme.rigid_indices]
    extent_px = np.fmax.reduce(rigid_px, 1) - np.fmin.reduce(rigid_px, 1)
    is_usable = (np.isfinite(rigid_px[..., 0]).sum(1) >= MIN_POINT_COUNT) & (extent_px.min(1) >= MIN_EXTENT_PX)
    requirement = (
        f"{MIN_POINT_COUNT} labelled points of {scheme.name}, excluding the outline, "
        f"that span {MIN_EXTENT_PX} px or more"
    )
    if not is_usable.any():
        raise UsageError(f"{path}: no face has {requirement}")
    if not is_usable.all():
        example_name = labels.paths[~is_usable][0].name
        log_message(f"{path}: skipped {(~is_usable).sum()} faces, such as in {example_name}, that lack {requirement}")
    return replace(labels, points_px=points_px, visibility=visibility).select_faces(np.flatnonzero(is_usable))
