"""The inference pipeline, which turns decoded frames into rows. This code is the same for every device."""

import math
from collections.abc import Callable, Generator, Iterable
from functools import partial

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.align.cascade import Cascade
from facetrail.align.landmark_predictor import LandmarkPredictor
from facetrail.core.options import Options, PoseFrom
from facetrail.core.requests import Task
from facetrail.core.rotations import compute_euler_angles_deg, convert_pose_reference
from facetrail.core.types import NO_FACE, Frame, Rows, estimate_focal_length_px
from facetrail.detect.detector import Detector
from facetrail.detect.external_detections import ExternalDetections
from facetrail.detect.verification import align_user_boxes, find_faces
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import Backend
from facetrail.model.bundle import ModelBundle
from facetrail.model.loading import load_backend
from facetrail.track.appearance import AppearanceExtractor
from facetrail.track.association import assign_untracked_ids
from facetrail.track.keyframes import LandmarkGroups
from facetrail.track.smoothing import smooth_tracks
from facetrail.track.tracker import Tracker, TrackerComponents
from facetrail.track.windows import WINDOW_DURATION_S, Window, WindowReader
from facetrail_kernels.compilation import jit_cached

# The faces of a window, as three arrays [faces]: the frame's index in the window, the face id and the alignment record.
type WindowFaces = tuple[np.ndarray, ...]


@jit_cached
def _convert_to_stored_pixels(alignments: np.ndarray, width_px: float, height_px: float, pixel_aspect: float) -> None:
    """Convert the points of `alignments` [faces], in place, from square pixels to the frame's stored pixels.

    Points outside the frame, which is `width_px` by `height_px` square pixels, get a visibility of 0.
    """
    for alignment in alignments:
        for i in range(len(alignment.visibility)):
            x = alignment.points_px[i, 0] + 0.5
            y = alignment.points_px[i, 1] + 0.5
            if x < 0 or y < 0 or x > width_px or y > height_px:
                alignment.visibility[i] = 0
            alignment.points_px[i, 0] = x / pixel_aspect - 0.5


def _add_faceless_frames(faces: WindowFaces, frame_count: int) -> WindowFaces:
    """Return `faces` followed by an entry of NO_FACE and NaN for each of the `frame_count` frames that has no face."""
    frame_indices, face_ids, alignments = faces
    faceless_indices = list(set(range(frame_count)) - set(frame_indices.tolist()))
    if not faceless_indices:
        return faces
    frame_indices = np.append(frame_indices, faceless_indices)
    face_ids = np.append(face_ids, [NO_FACE] * len(faceless_indices))
    padded_alignments = np.full(len(frame_indices), np.nan, alignments.dtype)
    padded_alignments[: len(alignments)] = alignments
    return frame_indices, face_ids, padded_alignments


class Pipeline:
    """The networks of `model` on `device`, a name or a loaded backend. Any number of videos may use it concurrently."""

    def __init__(self, model: ModelBundle, device: str | Backend) -> None:
        backend = load_backend(model, device) if isinstance(device, str) else device
        cascade = Cascade.load(model.path / "cascade.safetensors", backend.device)
        aligner = Aligner(backend, cascade, model.scheme, model.crop_config, model.thresholds)
        tracking_network = None
        if backend.tracking_network and not model.crop_config.mirrored:
            tracking_network = LandmarkPredictor(
                aligner, backend.tracking_network, model.network_configs["follower"]["crop_px"]
            )
        appearance_extractor = AppearanceExtractor(aligner, cascade.mean_look)
        landmark_groups = LandmarkGroups.from_scheme(model.scheme)
        self.backend = backend
        self.aligner = aligner
        self.networks = TrackerComponents(
            aligner, Detector(backend), tracking_network, appearance_extractor, landmark_groups
        )
        self._pupil_indices = model.scheme.pupil_indices

    def process_frames(
        self,
        frames: Iterable[Frame | None],
        pixel_aspect: float,
        options: Options,
        external_detections: ExternalDetections | None,
        emit: Callable[[Rows], None],
        is_live: bool = False,
    ) -> Task[None]:
        """Find and align the faces in one video's `frames`, and pass each window's rows to `emit`, unsmoothed.

        None in `frames` means that the decoder has no frame ready. `pixel_aspect` is the width of a pixel over its
        height. `external_detections` replace the detector. With `is_live`, the duration of a window is limited even
        without tracking, which limits the latency of the rows.
        """
        max_duration_s = WINDOW_DURATION_S if options.track or is_live else math.inf
        window_reader = WindowReader(
            iter(frames), pixel_aspect, self.backend.device, options.min_face_px, options.every, max_duration_s
        )
        find_window_faces: Callable[[Window], Task[WindowFaces]]
        if options.track:
            find_window_faces = Tracker(self.networks, options, external_detections).track_window
        else:
            find_window_faces = partial(self._find_untracked_faces, options, external_detections)
        while not window_reader.is_exhausted:
            ready_windows = yield from window_reader.read_windows()
            # No variable refers to a finished window, so its frames are freed before the next ones are decoded.
            while ready_windows:
                faces = yield from find_window_faces(ready_windows[0])
                emit(self._make_rows(ready_windows[0], options, faces))
                del ready_windows[0]
            yield []  # lets the scheduler deliver the rows before the task waits for more frames

    def iter_rows(
        self, frames: Iterable[Frame], pixel_aspect: float, options: Options, thread_count: int = 1
    ) -> Generator[Rows]:
        """Yield the rows of one video's `frames`, on a scheduler of their own, and smoothed if `options.smooth`."""
        scheduler = Scheduler(self.backend, thread_count)
        row_batches = scheduler.stream_results(partial(self.process_frames, frames, pixel_aspect, options, None))
        yield from smooth_tracks(row_batches) if options.smooth else row_batches

    def _find_untracked_faces(
        self, options: Options, external_detections: ExternalDetections | None, window: Window
    ) -> Task[WindowFaces]:
        """Detect the faces in each frame of `window` independently, or align `external_detections`.

        Return at most `options.max_faces` faces for each frame, with their ids.
        """
        if external_detections is None:
            frame_indices, alignments = yield from find_faces(
                self.aligner, self.networks.detector, window.frames, options.min_face_px
            )
            face_ids = np.full(len(frame_indices), NO_FACE)
        else:
            frame_indices, alignments, face_ids = yield from align_user_boxes(
                self.aligner, window.frames, window.frame_numbers, external_detections
            )
        first_free_id = external_detections.first_free_id if external_detections else 0
        face_ids = assign_untracked_ids(frame_indices, alignments["roi"], face_ids, options.max_faces, first_free_id)
        keep_mask = face_ids != NO_FACE
        return frame_indices[keep_mask], face_ids[keep_mask], alignments[keep_mask]

    def _make_rows(self, window: Window, options: Options, faces: WindowFaces) -> Rows:
        """Return the rows of `window`, sorted by frame and id: one for each of `faces` and for each faceless frame."""
        frame_indices, face_ids, alignments = _add_faceless_frames(faces, len(window.frame_numbers))
        sort_indices = np.lexsort((face_ids, frame_indices))
        frame_indices = frame_indices[sort_indices]
        alignments = alignments.take(sort_indices)
        row_count = len(frame_indices)
        frame_size_px = window.frames[:1].size_px[0]
        focal_px = options.focal_px or estimate_focal_length_px(*frame_size_px)
        # From the camera center to each head's origin in the image plane: [rows, 3].
        view_rays_px = np.column_stack(
            [alignments["origin_px"] - (frame_size_px - 1) / 2, np.full(row_count, focal_px)]
        )
        _convert_to_stored_pixels(alignments, frame_size_px[0], frame_size_px[1], window.frames.pixel_aspect[0])
        landmark_slice = slice(self.aligner.scheme.landmark_count)
        points_px = alignments["points_px"]
        if self._pupil_indices:
            pupils_px = points_px[:, self._pupil_indices]
        else:
            pupils_px = np.full((row_count, 2, 2), np.nan, np.float32)
        rows = Rows(
            frame=np.array(window.frame_numbers, np.int64).take(frame_indices),
            time_s=np.array(window.times_s).take(frame_indices),
            face_id=face_ids[sort_indices].astype(np.int32),
            score=alignments["score"].copy(),
            points_px=points_px[:, landmark_slice].copy(),
            visibility=alignments["visibility"][:, landmark_slice].copy(),
            angles_deg=compute_euler_angles_deg(alignments["rotation"]).astype(np.float32),
            # The position of the head's origin in camera coordinates: [rows, 3].
            place_mm=(view_rays_px / alignments["px_per_mm"][:, None]).astype(np.float32),
            quality=alignments["quality"].copy(),
            pupils_px=pupils_px,
            shot=np.full(row_count, window.shot, np.int32),
        )
        return rows if options.pose_from == PoseFrom.LENS else convert_pose_reference(rows, to_lens=False)
