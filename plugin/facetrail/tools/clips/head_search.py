"""Finds the heads that `blur` masks: the tracker's, and those that only a wider search of single frames finds."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from facetrail.core.matching import suppress_non_maxima
from facetrail.core.options import Options
from facetrail.core.requests import Task
from facetrail.core.roi_geometry import ROI_CENTER, ROI_MARGIN_FACTOR, ROI_SIDE
from facetrail.core.types import Frame, YuvImage
from facetrail.detect.detector import Detector, build_pyramid
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.tools.clips import enhancement
from facetrail.tools.clips.candidates import (
    MIN_LANDMARK_FACE_SCORE,
    KnownFaces,
    Sensitivity,
    are_confirmed,
    verify_candidates,
)
from facetrail.tools.clips.mask_timeline import Boundary, FrameHeads, Head
from facetrail.tools.clips.masks import center_on_heads
from facetrail.track.shots import SHOT_GRID_SIZE, TIMESTAMP_REORDER_TOLERANCE_S, has_different_content
from facetrail.track.tracker import Tracker
from facetrail.track.windows import Window, WindowReader
from facetrail.video.reader import VideoInfo
from facetrail.video.yuv import make_frame_batch

# The interval between probes: searches of a video frame in the variants of VIDEO_PROBES, which rarely contain a face.
# It is shorter than a mask's temporal margin.
PROBE_INTERVAL_S = 0.2
# A cut ends the masks only between thumbnails whose luma has this standard deviation. With less, the differences
# between two frames of a fade are mostly rounding.
MIN_CUT_CONTRAST = 10
# A head that is turned further than this from the lens may be turning away, and show its profile after the track's end.
MIN_PROFILE_ANGLE_RAD = np.radians(60)
# A candidate that is neither tracked nor recognized by the landmark network gets a mask of this relative size, centered
# on its face. On training scenes, smaller masks began to leave faces partly visible.
LOW_SCORE_MASK_SCALE = 0.8


class SearchVariant(NamedTuple):
    """The preprocessing of a frame for the detector: a rotation in steps of 90 degrees, and local equalization."""

    quarter_turns: int = 0
    is_equalized: bool = False


# The thresholds are higher for video, where a face can be detected in many frames, and a false positive is also masked
# in the neighboring frames.
STILL_SENSITIVITY = Sensitivity(min_detector_score=0.12, min_evidence=-3.3, peer_threshold_reduction=3)
VIDEO_SENSITIVITY = Sensitivity(min_detector_score=0.3, min_evidence=-1.5)
# For a variant that has shown no confirmed face yet. Most frames have none there, and would only get false masks.
PROBE_SENSITIVITY = Sensitivity(min_detector_score=0.4, min_evidence=3)

# The detector is trained on rolls up to 100 degrees, so a rotation by 180 degrees covers all others. Its recall drops
# near that limit, and a still image has no other frames to compensate, so it is searched in more rotations.
VIDEO_PROBES = (SearchVariant(quarter_turns=2), SearchVariant(is_equalized=True))
STILL_PROBES = (
    *VIDEO_PROBES,
    SearchVariant(quarter_turns=1),
    SearchVariant(quarter_turns=3),
    SearchVariant(quarter_turns=2, is_equalized=True),
)


class _PreparedFrame(NamedTuple):
    """A frame after preprocessing for the networks."""

    image: YuvImage  # with its contrast stretched, if that was low
    has_low_contrast: bool


def has_independent_frames(info: VideoInfo) -> bool:
    """Return whether the input is an image, or its frame period is at least PROBE_INTERVAL_S.

    Each frame of such an input is searched as a still image.
    """
    return info.is_image or info.period_s >= PROBE_INTERVAL_S


class HeadSearch:
    """Finds the heads in one video. `detector` searches single frames, and `pipeline`'s detector tracks and probes."""

    def __init__(self, pipeline: Pipeline, detector: Detector, info: VideoInfo, min_face_px: float) -> None:
        self._pipeline = pipeline
        self._detector = detector
        self._info = info
        self._min_face_px = min_face_px
        self._tracker = Tracker(pipeline.networks, Options(min_face_px=min_face_px))
        self._prepared_frames: dict[int, _PreparedFrame] = {}  # by frame number, until their window is searched
        self._previous_shot = 0
        self._previous_frame: tuple[float, _PreparedFrame] | None = None  # with its time

    def iter_heads(self, frames: Iterable[Frame], thread_count: int) -> Generator[FrameHeads]:
        """Yield the heads of each of `frames`, in order."""
        return Scheduler(self._pipeline.backend, thread_count).stream_results(partial(self._search_video, frames))

    def _search_video(self, frames: Iterable[Frame], emit: Callable[[FrameHeads], None]) -> Task[None]:
        """Call `emit` with the heads of each of `frames`, a window at a time."""
        device = self._pipeline.backend.device
        window_reader = WindowReader(self._prepare_frames(frames), self._info.pixel_aspect, device, self._min_face_px)
        while not window_reader.is_exhausted:
            for window in (yield from window_reader.read_windows()):
                yield from self._search_window(window, emit)
            yield []  # an empty request list, so that the caller consumes the results before more frames are decoded

    def _prepare_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield `frames` with low contrast stretched, and store each in `_prepared_frames`."""
        for frame in frames:
            image = frame.image
            has_low_contrast = enhancement.has_low_contrast(image)
            if has_low_contrast:
                image = enhancement.stretch_contrast(image)._replace(alpha=image.alpha)
            self._prepared_frames[frame.frame_index] = _PreparedFrame(image, has_low_contrast)
            yield frame._replace(image=image)

    def _search_window(self, window: Window, emit: Callable[[FrameHeads], None]) -> Task[None]:
        """Track and search the frames of `window`, and call `emit` with the heads of each."""
        frames = [self._prepared_frames.pop(frame_number) for frame_number in window.frame_numbers]
        search = _WindowSearch(self._pipeline, self._detector, self._info, self._min_face_px, window, frames)
        heads_by_frame: list[list[Head]] = [[] for _ in frames]

        def add_heads(frame_indices: np.ndarray, alignments: np.ndarray, track_ids: Sequence[int | None]) -> None:
            """Append a Head to `heads_by_frame` for each of `alignments` [N], at `frame_indices` [N]."""
            face_rois = alignments["roi"]
            head_rois = center_on_heads(face_rois, alignments["rotation"])
            is_untracked = np.array([track_id is None for track_id in track_ids], bool)
            needs_small_mask = is_untracked & (alignments["score"] < MIN_LANDMARK_FACE_SCORE)
            head_rois[needs_small_mask] = face_rois[needs_small_mask]
            head_rois[needs_small_mask, ROI_SIDE] *= LOW_SCORE_MASK_SCALE
            half_sides_px = face_rois[:, ROI_SIDE, None] / (2 * ROI_MARGIN_FACTOR)
            is_at_edge = (face_rois[:, ROI_CENTER] < half_sides_px) | (
                face_rois[:, ROI_CENTER] + half_sides_px > search.size_px
            )
            is_in_profile = alignments["rotation"][:, 2, 2] < np.cos(MIN_PROFILE_ANGLE_RAD)
            is_confirmed = are_confirmed(alignments)
            for face_index, frame_index in enumerate(frame_indices.tolist()):
                is_gradual = (
                    bool(is_at_edge[face_index].any() or is_in_profile[face_index])
                    or frames[frame_index].has_low_contrast
                )
                heads_by_frame[frame_index].append(
                    Head(head_rois[face_index], bool(is_confirmed[face_index]), is_gradual, track_ids[face_index])
                )

        if self._info.is_image:
            tracked_faces = search.tracker_faces  # none
            yield from search.find_faces(*tracked_faces)
        else:
            frame_indices, track_ids, alignments = yield from self._tracker.track_window(window, search.find_faces)
            add_heads(frame_indices, alignments, track_ids.tolist())
            tracked_faces = KnownFaces.from_alignments(frame_indices, alignments)
        # The search skipped the tracker's faces, but the tracker returns only those that it then gave an id.
        frame_indices, rois, _ = search.tracker_faces
        for face_index in np.flatnonzero(tracked_faces.are_new_rois(frame_indices, rois)):
            heads_by_frame[frame_indices[face_index]].append(Head(rois[face_index], is_confirmed=False))
        is_untracked = tracked_faces.are_new_rois(search.frame_indices, search.alignments["roi"])
        add_heads(search.frame_indices[is_untracked], search.alignments[is_untracked], [None] * is_untracked.sum())

        for time_s, frame, frame_heads in zip(window.times_s, frames, heads_by_frame, strict=True):
            emit(FrameHeads(time_s, self._classify_boundary(window.shot, time_s, frame), frame_heads))
            self._previous_shot = window.shot
            self._previous_frame = (time_s, frame)

    def _classify_boundary(self, shot: int, time_s: float, frame: _PreparedFrame) -> Boundary:
        """Return the type of boundary between the previous frame and `frame`, whose shot index is `shot`."""
        if self._previous_frame is None or shot == self._previous_shot:
            return Boundary.NONE
        previous_time_s, previous_frame = self._previous_frame
        if self._info.is_image or time_s < previous_time_s - TIMESTAMP_REORDER_TOLERANCE_S:
            return Boundary.CUT
        previous_thumbnail = _make_thumbnail(previous_frame.image)
        thumbnail = _make_thumbnail(frame.image)
        # A low-contrast frame may be part of a fade, and still contain the faces of the adjacent frame.
        if (
            previous_frame.has_low_contrast
            or frame.has_low_contrast
            or min(previous_thumbnail.std(), thumbnail.std()) < MIN_CUT_CONTRAST
        ):
            return Boundary.NONE
        return Boundary.CUT if has_different_content(previous_thumbnail, thumbnail) else Boundary.TRANSITION


class _WindowSearch:
    """Searches one window's frames individually. Results accumulate in `frame_indices` [N] and `alignments` [N]."""

    def __init__(
        self,
        pipeline: Pipeline,
        detector: Detector,
        info: VideoInfo,
        min_face_px: float,
        window: Window,
        frames: Sequence[_PreparedFrame],
    ) -> None:
        self._pipeline = pipeline
        self._detector = detector
        self._info = info
        self._min_face_px = min_face_px
        self._times_s = window.times_s
        self._layers = [_extract_layers(frame.image) for frame in frames]
        self.size_px = (info.width * info.pixel_aspect, info.height)
        self.frame_indices = np.zeros(0, int)
        self.alignments = np.empty(0, pipeline.aligner.alignment_dtype)
        self.tracker_faces = KnownFaces.from_alignments(self.frame_indices, self.alignments)  # set by `find_faces`

    def find_faces(
        self, frame_indices: np.ndarray, rois: np.ndarray, is_well_aligned: np.ndarray
    ) -> Task[tuple[np.ndarray, np.ndarray]]:
        """Search the window for new faces, and return the frame indices [M] and alignments [M] of the confirmed ones.

        The arguments are the fields of KnownFaces. All new faces, confirmed or not, are appended to
        `self.frame_indices` and `self.alignments`. This method is the tracker's ExtraSearch callback.
        """
        known_faces = KnownFaces(frame_indices, rois, is_well_aligned)
        self.tracker_faces = known_faces
        all_indices = range(len(self._layers))
        sensitivity = STILL_SENSITIVITY if has_independent_frames(self._info) else VIDEO_SENSITIVITY
        yield from self._search_variant(known_faces, all_indices, SearchVariant(), sensitivity, self._detector)
        probe_indices = self._select_probe_indices()
        probe_detector = self._pipeline.networks.detector
        for variant in STILL_PROBES if has_independent_frames(self._info) else VIDEO_PROBES:
            face_count = len(self.alignments)
            yield from self._search_variant(known_faces, probe_indices, variant, PROBE_SENSITIVITY, probe_detector)
            if are_confirmed(self.alignments[face_count:]).any():
                yield from self._search_variant(known_faces, all_indices, variant, sensitivity, self._detector)
        is_confirmed = are_confirmed(self.alignments)
        return self.frame_indices[is_confirmed], self.alignments[is_confirmed]

    def _select_probe_indices(self) -> list[int]:
        """Return the indices of the frames to probe: the first, which may follow a cut, and one per PROBE_INTERVAL_S.

        If the input has independent frames, all indices are returned.
        """
        probe_indices = [0]
        for frame_index, time_s in enumerate(self._times_s[1:], 1):
            if has_independent_frames(self._info) or abs(time_s - self._times_s[probe_indices[-1]]) >= PROBE_INTERVAL_S:
                probe_indices.append(frame_index)
        return probe_indices

    def _search_variant(
        self,
        tracked_faces: KnownFaces,
        frame_indices: Sequence[int],
        variant: SearchVariant,
        sensitivity: Sensitivity,
        detector: Detector,
    ) -> Task[None]:
        """Search each layer of the frames at `frame_indices` in `variant`.

        Faces that are neither in `tracked_faces` nor in `self.alignments` are appended to `self.frame_indices` and
        `self.alignments`.
        """
        known_faces = tracked_faces.concatenate_faces(KnownFaces.from_alignments(self.frame_indices, self.alignments))
        frame_index_by_image = np.array([index for index in frame_indices for _ in self._layers[index]])
        images = [image for index in frame_indices for image in self._layers[index]]
        if variant.is_equalized:
            images = [enhancement.equalize_locally(image) for image in images]
        image_batch = make_frame_batch(images, self._info.pixel_aspect, self._pipeline.backend.device)
        views = [
            view
            for index in range(len(images))
            for view in build_pyramid(index, self.size_px, self._min_face_px, variant.quarter_turns)
        ]
        candidates = yield from detector.detect_faces(
            image_batch, views, self._min_face_px, sensitivity.min_detector_score
        )
        candidates = candidates.take(
            known_faces.are_new_rois(frame_index_by_image[candidates.frame_index], candidates.rois)
        )
        image_indices, alignments = yield from verify_candidates(
            self._pipeline.aligner, detector, image_batch, candidates, sensitivity
        )
        face_frame_indices = frame_index_by_image[image_indices]
        # Several layers show the same face.
        keep_indices = suppress_non_maxima(alignments["roi"], alignments["score"], face_frame_indices)
        keep_indices = keep_indices[
            known_faces.are_new_rois(face_frame_indices[keep_indices], alignments["roi"][keep_indices])
        ]
        self.frame_indices = np.concatenate([self.frame_indices, face_frame_indices[keep_indices]])
        self.alignments = np.concatenate([self.alignments, alignments[keep_indices]], dtype=alignments.dtype)


def _extract_layers(image: YuvImage) -> list[YuvImage]:
    """Return the layers of `image`, which are searched separately.

    They are `image` itself, its two fields if it is interlaced, and its composite over gray if it has alpha.
    """
    layers = [image]
    if enhancement.has_combing(image):
        layers += enhancement.split_fields(image)
    if image.alpha is not None:
        layers.append(enhancement.composite_over_gray(image, image.alpha))
    return layers


def _make_thumbnail(image: YuvImage) -> np.ndarray:
    """Return the downscaled luma of `image` as float32 [SHOT_GRID_SIZE ** 2], as the shot detector compares it."""
    return (
        cv2.resize(image.planes[0], (SHOT_GRID_SIZE, SHOT_GRID_SIZE), interpolation=cv2.INTER_AREA)
        .astype(np.float32)
        .ravel()
    )
