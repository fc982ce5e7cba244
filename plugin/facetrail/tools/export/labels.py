"""Exports a table as training labels, iBUG .pts files or COCO keypoints, with its frames as JPEG images."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from facetrail.core.filenames import build_table_path
from facetrail.core.output import open_output
from facetrail.core.types import NO_FACE, VISIBILITY_THRESHOLD
from facetrail.core.version import __version__
from facetrail.tools.export.pairing import zip_frames_with_rows
from facetrail.tools.export.selection import FilteredTable
from facetrail.video.reader import open_video
from facetrail.video.yuv import flatten_image

JPEG_QUALITY = 95
# COCO's keypoint flags.
COCO_NOT_LABELED = 0
COCO_OCCLUDED = 1
COCO_VISIBLE = 2


class FaceLabels(NamedTuple):
    """The labels of one face with L landmarks."""

    points_px: np.ndarray  # [L, 2]
    visibility: np.ndarray  # [L]
    pupils_px: np.ndarray  # [2, 2]; NaN or empty if there are none
    face_id: int = 0


def iter_labeled_frames(
    filtered_table: FilteredTable, video_path: Path
) -> Iterator[tuple[Path, np.ndarray, list[FaceLabels]]]:
    """Yield each frame that has a face as its relative path without extension, its RGB [H, W, 3], and its labels.

    Raises InputError if `filtered_table` does not match the video at `video_path`.
    """
    with open_video(video_path, sequence_fps=filtered_table.metadata.options.sequence_fps) as video:
        for frame, rows in zip_frames_with_rows(video_path, video, filtered_table, is_trusted=False):
            if rows is not None and rows.face_id[0] != NO_FACE:
                image_name = build_table_path(Path(filtered_table.table.video), "") / f"{frame.frame_index:06}"
                faces = map(
                    FaceLabels, rows.points_px, rows.visibility, rows.pupils_px, rows.face_id.tolist(), strict=True
                )
                yield image_name, flatten_image(frame.image), list(faces)


def _encode_jpeg(rgb: np.ndarray) -> bytes:
    """Return `rgb`, uint8 [H, W, 3], encoded as a JPEG file of JPEG_QUALITY."""
    _, jpeg_buffer = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return jpeg_buffer.tobytes()


def _write_file(path: Path, content: bytes, overwrite: bool) -> None:
    """Write `content` atomically to `path`. Raises UsageError if it exists and `overwrite` is False."""
    with open_output(path, overwrite) as file:
        file.write(content)


def write_pts(filtered_table: FilteredTable, video_path: Path, output_directory: Path, overwrite: bool) -> None:
    """Write a .pts file for each face, with its own copy of the image, since readers match the two by name."""
    for image_name, rgb, faces in iter_labeled_frames(filtered_table, video_path):
        jpeg_bytes = _encode_jpeg(rgb)
        for face in faces:
            point_lines = [f"{x:.3f} {y:.3f}" for x, y in face.points_px + 1]  # the format counts pixels from 1
            pts_text = "\n".join(["version: 1", f"n_points: {len(point_lines)}", "{", *point_lines, "}\n"])
            _write_file(output_directory / f"{image_name}_{face.face_id}.jpg", jpeg_bytes, overwrite)
            _write_file(output_directory / f"{image_name}_{face.face_id}.pts", pts_text.encode(), overwrite)


class CocoWriter:
    """Writes a COCO keypoint file, one image at a time. The file is valid only after `finish`."""

    def __init__(self, path: Path, file: BinaryIO, overwrite: bool, label_outside_points: bool = True) -> None:
        """Start the JSON in `file`, whose final path is `path`. The images go into `path` without its extension.

        With `label_outside_points`, a keypoint outside its image keeps its position, which only `train` expects.
        """
        self._path = path
        self._file = file
        self._overwrite = overwrite
        self._label_outside_points = label_outside_points
        self._annotation_file = TemporaryFile()  # noqa: SIM115  # buffers the annotations, which follow all images
        self._image_count = 0
        self._annotation_count = 0
        self._landmark_count = 0
        info = {"description": "model-labelled by facetrail", "labelled_by": "model", "facetrail_version": __version__}
        file.write(f'{{"info":{json.dumps(info)},"images":['.encode())

    def add_image(self, image_name: Path, rgb: np.ndarray, faces: Iterable[FaceLabels], **extra_fields: str) -> None:
        """Save `rgb` [H, W, 3] as `image_name`.jpg, and add its entry, with `extra_fields`, and its annotations."""
        image_path = self._path.with_suffix("") / f"{image_name}.jpg"
        _write_file(image_path, _encode_jpeg(rgb), self._overwrite)
        self._image_count += 1
        height, width = rgb.shape[:2]
        image_entry = {
            "file_name": image_path.relative_to(self._path.parent).as_posix(),
            "width": width,
            "height": height,
        }
        _append_json_item(self._file, self._image_count, image_entry | extra_fields)
        for face in faces:
            self._landmark_count = len(face.points_px)
            annotation = _build_annotation(face, np.array([width, height]), self._label_outside_points)
            if annotation["area"] > 0:  # else the face is entirely outside the image
                self._annotation_count += 1
                annotation = {"image_id": self._image_count} | annotation
                _append_json_item(self._annotation_file, self._annotation_count, annotation)

    def finish(self) -> None:
        """Write the category and the buffered annotations, and end the JSON. The file is not closed."""
        category = {"id": 1, "name": "face", "keypoints": list(map(str, range(self._landmark_count))), "skeleton": []}
        self._file.write(f'],"categories":[{json.dumps(category)}],"annotations":['.encode())
        with self._annotation_file:
            self._annotation_file.seek(0)
            shutil.copyfileobj(self._annotation_file, self._file)
        self._file.write(b"]}\n")


def _build_annotation(face: FaceLabels, image_size_px: np.ndarray, label_outside_points: bool) -> dict[str, Any]:
    """Return the COCO annotation of `face`, with its box clipped to `image_size_px` (width, height).

    Unless `label_outside_points` is set, a keypoint outside the image is (0, 0, COCO_NOT_LABELED).
    """
    points_px = face.points_px.astype(float).round(2)
    clipped_points_px = points_px.clip(0, image_size_px)
    top_left_px = clipped_points_px.min(axis=0)
    # The minimum keeps rounding from taking corner + size beyond the image.
    box_size_px = np.minimum((clipped_points_px.max(axis=0) - top_left_px).round(2), image_size_px - top_left_px)
    keypoint_flags = np.where(face.visibility < VISIBILITY_THRESHOLD, COCO_OCCLUDED, COCO_VISIBLE)
    if not label_outside_points:
        is_inside = ((points_px >= 0) & (points_px < image_size_px)).all(axis=1)
        keypoint_flags[~is_inside] = COCO_NOT_LABELED
        points_px[~is_inside] = 0
    annotation = {
        "category_id": 1,
        "iscrowd": 0,
        "face_id": face.face_id,
        "num_keypoints": int(np.count_nonzero(keypoint_flags)),
        "bbox": [*top_left_px, *box_size_px],
        "area": round(box_size_px.prod(), 1),
        "keypoints": [
            value
            for point, flag in zip(points_px.tolist(), keypoint_flags.tolist(), strict=True)
            for value in (*point, flag)
        ],
    }
    if np.isfinite(face.pupils_px).any():
        annotation["pupils"] = face.pupils_px.astype(float).round(2).ravel().tolist()
    return annotation


def _append_json_item(file: BinaryIO, item_id: int, fields: dict[str, Any]) -> None:
    """Append an object with `item_id` and `fields` to an open JSON array, whose ids count from 1."""
    separator = b"\n" if item_id == 1 else b",\n"
    file.write(separator + json.dumps({"id": item_id} | fields, separators=(",", ":")).encode())
