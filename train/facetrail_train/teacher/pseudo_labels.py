"""Labels directories of images with the teacher, using the detection and alignment code of inference."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from facetrail.align.aligner import Aligner
from facetrail.align.cascade import Cascade
from facetrail.core.errors import InputError, UsageError
from facetrail.core.output import open_output
from facetrail.core.requests import Task
from facetrail.core.roi_geometry import ROI_CENTER, ROI_SIDE
from facetrail.core.schemes import Scheme
from facetrail.core.types import YuvImage
from facetrail.detect.detector import Detector
from facetrail.detect.verification import find_faces
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import Backend, InferenceFunction
from facetrail.model.bundle import CropConfig
from facetrail.model.thresholds import Thresholds
from facetrail.tools.export.labels import CocoWriter, FaceLabels
from facetrail.video.reader import open_video
from facetrail.video.yuv import convert_yuv_to_rgb, make_frame_batch
from facetrail_kernels.device import CPU
from facetrail_train.device import copy_to_device, use_mixed_precision
from facetrail_train.progress import log_message, show_progress
from facetrail_train.recipe import TeacherSettings
from facetrail_train.teacher.network import TeacherNetwork

MIN_FACE_PX = 48  # Smaller faces have too little detail to train on.
DETECTION_THRESHOLDS = Thresholds(candidate_score=0.4)
PROFILE_YAW_RANGE_DEG = 20, 55  # Over this range, the labels are blended from the first protocol to the profile's.
IMAGES_PER_CHUNK = 64  # Limits the number of decoded images in memory.
BATCH_SIZE = 32
SAVED_CROP_SCALE = 2.0  # The side of a saved crop, divided by that of its face's ROI.
MAX_SAVED_ROI_SIDE_PX = 256  # A crop is downsampled so that its face's ROI is at most this large.


def wrap_teacher(
    teacher: TeacherNetwork, protocol_index: int, flip_indices: Sequence[int] | None = None
) -> InferenceFunction:
    """Return a function that runs the teacher's head `protocol_index` on NumPy crops, as a landmark network.

    With `flip_indices`, each point's counterpart on the other side, it flips the crops and flips the results back.
    """

    @torch.no_grad()
    def run_teacher(crops: np.ndarray) -> list[np.ndarray]:
        """Return the heatmaps [N, L, M, M], visibilities [N, L] and face scores [N] of `crops` [N, S, S, 3]."""
        device_crops = copy_to_device(crops)
        if flip_indices:
            device_crops = device_crops.flip(2)
        with use_mixed_precision():
            features = teacher.extract_features(device_crops, copy_to_device([protocol_index] * len(crops)))
        heatmaps, visibility_logits, score_logits = teacher.apply_heads(*(feature.float() for feature in features))
        if flip_indices:
            heatmaps = heatmaps[:, flip_indices].flip(3)
            visibility_logits = visibility_logits[:, flip_indices]
        outputs = heatmaps, visibility_logits.sigmoid(), score_logits.sigmoid()
        return [output.contiguous().cpu().numpy() for output in outputs]

    return run_teacher


class PseudoLabeler:
    """Detects faces with `detector` and labels them with `teacher`. `cascade` must return the heatmaps' means."""

    def __init__(
        self,
        teacher: TeacherNetwork,
        settings: TeacherSettings,
        detector: InferenceFunction,
        cascade: Cascade,
        scheme: Scheme,
    ) -> None:
        backend = Backend(
            CPU, detector, wrap_teacher(teacher, protocol_index=0), batch_px=BATCH_SIZE * settings.crop_px**2
        )
        crop_config = CropConfig(settings.crop_px)

        def create_aligners(protocol_index: int) -> list[Aligner]:
            """Return the unflipped and the flipped aligner of one annotation protocol."""
            networks = wrap_teacher(teacher, protocol_index), wrap_teacher(teacher, protocol_index, scheme.flip_indices)
            return [
                Aligner(backend._replace(landmark_network=network), cascade, scheme, crop_config, DETECTION_THRESHOLDS)
                for network in networks
            ]

        self._aligner, self._flipped_aligner = create_aligners(protocol_index=0)
        self._profile_aligners = []
        if settings.profile_way:
            self._profile_aligners = create_aligners(list(settings.ways or ()).index(settings.profile_way))
        self._detector = Detector(backend)
        self._scheduler = Scheduler(backend)
        self._scheme = scheme
        self._max_flip_distance = settings.most_doubt

    def align_faces(self, images: Sequence[YuvImage]) -> Task[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Detect and align the N faces in `images`.

        Returns each face's image index [N], its alignment [N], and whether its unflipped and flipped alignments are
        consistent [N], that is, closer than `teacher.most_doubt` ROI sides on average. The points and visibilities are
        the mean of those two. Over `PROFILE_YAW_RANGE_DEG` the points are blended into those of the protocol
        `teacher.profile_way`, if set. Points outside the image get a visibility of 0.
        """
        frames = make_frame_batch(images)
        image_indices, alignments = yield from find_faces(self._aligner, self._detector, frames, MIN_FACE_PX)
        rois = alignments["roi"]
        flipped_alignments = yield from self._flipped_aligner.align_once(frames[image_indices], rois)
        flip_distances = (
            np.linalg.norm(alignments["points_px"] - flipped_alignments["points_px"], axis=2).mean(1)
            / rois[:, ROI_SIDE]
        )
        for field_name in ("points_px", "visibility"):
            alignments[field_name] = (alignments[field_name] + flipped_alignments[field_name]) / 2
        yaw_sines = np.abs(alignments["rotation"][:, 2, 0])
        profile_weights = np.interp(yaw_sines, np.sin(np.radians(PROFILE_YAW_RANGE_DEG)), [0, 1])
        profile_indices = np.flatnonzero(profile_weights)
        frontal_protocol_px = alignments["points_px"][profile_indices]
        for aligner in self._profile_aligners:
            profile_alignments = yield from aligner.align_once(
                frames[image_indices[profile_indices]], rois[profile_indices]
            )
            offsets_px = profile_alignments["points_px"] - frontal_protocol_px
            alignments["points_px"][profile_indices] += profile_weights[profile_indices, None, None] * offsets_px / 2
        points_px = alignments["points_px"]
        is_inside = (points_px > -0.5) & (points_px < frames[image_indices].size_px[:, None] - 0.5)
        alignments["visibility"][~is_inside.all(2)] = 0
        return image_indices, alignments, flip_distances < self._max_flip_distance

    def write_labels(self, directory_name: str, image_paths: Sequence[Path], output_path: Path) -> None:
        """Label the faces of `image_paths`, and write them to the COCO file `output_path` with a crop image of each.

        A face is excluded unless the mean distance between its unflipped and flipped alignments, normalized by ROI
        side, is below the recipe's `teacher.most_doubt`. Existing files are overwritten, and unreadable images are
        logged and skipped. Messages refer to the images as `directory_name`. Raises UsageError if no face is written.
        """
        detected_face_count = 0
        written_face_count = 0
        with open_output(output_path, overwrite=True) as output_file:
            writer = CocoWriter(output_path, output_file, overwrite=True)
            for chunk_start in show_progress("labels", range(0, len(image_paths), IMAGES_PER_CHUNK)):
                images_by_path = _read_images(image_paths[chunk_start : chunk_start + IMAGES_PER_CHUNK])
                if not images_by_path:
                    continue
                decoded_paths, images = zip(*images_by_path.items(), strict=True)
                image_indices, alignments, is_consistent = self._scheduler.run_task(self.align_faces(images))
                detected_face_count += len(image_indices)
                for image_index, alignment in zip(image_indices[is_consistent], alignments[is_consistent], strict=True):
                    crop_rgb, crop_labels = _crop_face(convert_yuv_to_rgb(images[image_index]), alignment, self._scheme)
                    written_face_count += 1
                    writer.add_image(
                        Path(f"{written_face_count:07}"),
                        crop_rgb,
                        [crop_labels],
                        source=decoded_paths[image_index].name,
                    )
            if not written_face_count:
                raise UsageError(
                    f"{directory_name}: none of the {detected_face_count} detected faces is within "
                    f"teacher.most_doubt = {self._max_flip_distance} of its flipped alignment"
                )
            writer.finish()
        log_message(
            f"{directory_name}: {detected_face_count} faces in {len(image_paths)} images, of which "
            f"{detected_face_count - written_face_count} are excluded by teacher.most_doubt; see {output_path}"
        )


def _read_images(paths: Sequence[Path]) -> dict[Path, YuvImage]:
    """Return the decoded images by path. An unreadable image is logged and skipped."""
    images = {}
    for path in paths:
        try:
            with open_video(path) as reader:
                images[path] = next(iter(reader)).image
        except InputError as error:
            log_message(str(error))
    return images


def _crop_face(rgb: np.ndarray, alignment: np.void, scheme: Scheme) -> tuple[np.ndarray, FaceLabels]:
    """Return a crop of `rgb` around `alignment`, and its labels in crop coordinates.

    The crop is `SAVED_CROP_SCALE` ROI sides wide, clipped to the image, and downsampled if the ROI exceeds
    `MAX_SAVED_ROI_SIDE_PX`. With crops, the memory that training needs depends on the number of faces, and not on the
    size of the images.
    """
    center_px = alignment["roi"][ROI_CENTER]
    side_px = alignment["roi"][ROI_SIDE]
    min_px, max_px = ((center_px + sign * SAVED_CROP_SCALE / 2 * side_px).clip(0).astype(int) for sign in (-1, 1))
    face_rgb = rgb[min_px[1] : max_px[1] + 1, min_px[0] : max_px[0] + 1]
    size_px = np.ceil(np.array(face_rgb.shape[1::-1]) * min(1, MAX_SAVED_ROI_SIDE_PX / side_px)).astype(int)
    points_px = (alignment["points_px"] - min_px + 0.5) * size_px / face_rgb.shape[1::-1] - 0.5
    labels = FaceLabels(
        points_px[: scheme.landmark_count],
        alignment["visibility"][: scheme.landmark_count],
        points_px[scheme.pupil_indices],
    )
    return cv2.resize(face_rgb, size_px.tolist(), interpolation=cv2.INTER_AREA), labels
