"""Test images made from scikit-image's public-domain astronaut by known transforms, and helpers that process them."""

from functools import partial

import cv2
import numpy as np
from skimage.data import astronaut

from facetrail.core.options import Options
from facetrail.core.types import Frame, Rows
from facetrail.detect.external_detections import ExternalDetections
from facetrail.engine.scheduler import Scheduler
from facetrail.track.smoothing import smooth_tracks
from facetrail.video.yuv import convert_rgb_to_yuv, make_frame_batch

PHOTO = astronaut()
FACE_CENTER_PX = np.array([224.0, 125.0])
# Annotated manually: the right pupil, then the left.
PUPILS_PX = np.array([[203.5, 101.0], [246.5, 103.5]])


def render_astronaut(center_px=(160, 120), scale=1.0, clockwise_deg=0.0, image_size_px=(320, 240)):
    """Return an RGB image with the face at `center_px`, and the affine matrix [2, 3] from `PHOTO` to that image.

    `image_size_px` is the image's width and height.
    """
    affine = cv2.getRotationMatrix2D(FACE_CENTER_PX.tolist(), -clockwise_deg, scale)
    affine[:, 2] += center_px - FACE_CENTER_PX
    return cv2.warpAffine(PHOTO[:300], affine, image_size_px), affine


def iter_image_frames(images, rate_hz=25):
    """Return an iterator over the RGB `images` as the frames of a video at `rate_hz`."""
    return (
        Frame(frame_index, frame_index / rate_hz, convert_rgb_to_yuv(image)) for frame_index, image in enumerate(images)
    )


def compute_pipeline_rows(pipeline, images, pixel_aspect=1.0, boxes=None, thread_count=1, rate_hz=25, **options):
    """Run `pipeline` on the RGB `images` as one video, and return all of its rows. `options` go to `Options`."""
    external_detections = None if boxes is None else ExternalDetections(boxes)
    task = partial(
        pipeline.process_frames,
        iter_image_frames(images, rate_hz),
        pixel_aspect,
        Options(**options),
        external_detections,
    )
    batches = Scheduler(pipeline.backend, thread_count).stream_results(task)
    return Rows.join(smooth_tracks(batches) if options.get("smooth") else batches)


def align_image_rois(aligner, image, rois, single_pass=False):
    """Return the alignments [N] of `rois` [N, 4] in the RGB `image`. With `single_pass`, no face is cropped again."""
    frames = make_frame_batch([convert_rgb_to_yuv(image)] * len(rois), device=aligner.backend.device)
    align = aligner.align_once if single_pass else aligner.align_faces
    return Scheduler(aligner.backend).run_task(align(frames, np.array(rois, float)))


def write_pts(path, points_px, newline="\n", encoding="utf-8"):
    """Write `points_px` [L, 2] to `path` in the one-based iBUG format, and an image of the face beside it."""
    point_lines = [f"{x + 1} {y + 1}" for x, y in points_px]
    lines = ["version: 1", f"n_points:  {len(points_px)}", "{", *point_lines, "}", ""]
    path.write_bytes(newline.join(lines).encode(encoding))
    cv2.imwrite(str(path.with_suffix(".PNG")), render_astronaut()[0][..., ::-1])
