"""A caller's own search, which `Tracker.track_window` runs after the detector."""

import numpy as np

from facetrail.core.options import Options
from facetrail.core.roi_geometry import ROI_X
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.track.tracker import Tracker
from facetrail.track.windows import WindowReader
from support.astronaut import iter_image_frames, render_astronaut
from support.default_model import DEFAULT_MODEL


def test_an_extra_search_gets_the_known_faces_and_its_own_face_is_tracked_both_ways():
    pipeline = Pipeline(DEFAULT_MODEL, "cpu")
    scheduler = Scheduler(pipeline.backend)
    options = Options(min_face_px=120)  # too large for the detector to find the face on the right
    image = np.hstack([render_astronaut(scale=1.5)[0], render_astronaut(scale=0.4)[0]])
    [window] = scheduler.run_task(
        WindowReader(iter_image_frames([image] * 5), 1, pipeline.backend.device, options.min_face_px).read_windows()
    )

    def align_small_face(frame_indices, rois, is_well_aligned):
        assert frame_indices.tolist() == list(range(5))
        assert (rois[:, ROI_X] < 320).all()
        assert is_well_aligned.all()
        alignments = yield from pipeline.aligner.align_faces(window.frames[2:3], np.array([[480.0, 120, 50, 0]]))
        return np.array([2]), alignments

    frame_indices, face_ids, _ = scheduler.run_task(
        Tracker(pipeline.networks, options).track_window(window, align_small_face)
    )
    assert [frame_indices[face_ids == face_id].tolist() for face_id in (0, 1)] == [list(range(5))] * 2
