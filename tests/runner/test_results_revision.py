"""Tables of another revision of the results are recomputed, and a change of the results needs a new revision."""

import json

import numpy as np
import pytest

from facetrail import Rows, Tracer, read_rows
from facetrail.tables import RESULTS_REVISION
from support.commands import DEMO_VIDEO, run_facetrail

EXPECTED_REVISION = 1
FRAME_INDICES = [0, 13, 27, 49]
# For each of those frames: the landmarks' mean x and y, the width and height of their box, and pitch, yaw and roll.
EXPECTED_VALUES = [
    [216.03, 161.3, 147.98, 144.9, 4.93, 0.87, 3.01],
    [191.74, 160.15, 148.44, 145.73, 5.13, -0.13, -4.49],
    [168.19, 165.38, 148.27, 146.32, 5.46, 1.03, 5.81],
    [215.3, 159.28, 148.64, 146.19, 5.52, 0.95, 4.2],
]
# In pixels and degrees. The int8 networks round differently on other processors.
TOLERANCE = 0.75
FAILURE_MESSAGE = (
    "The results on the demo clip have changed. If that is intended, raise RESULTS_REVISION in "
    "facetrail/tables/__init__.py so that runs redo their tables, and update EXPECTED_REVISION and EXPECTED_VALUES."
)


def test_the_results_are_those_of_their_revision():
    rows = Rows.join(map(read_rows, Tracer(device="cpu").video(DEMO_VIDEO)))
    assert (rows.frame.tolist(), set(rows.face_id), set(rows.shot)) == (list(range(50)), {0}, {0}), FAILURE_MESSAGE
    face_measurements = np.hstack([rows.points_px.mean(1), rows.box_px[:, 2:], rows.angles_deg])[FRAME_INDICES]
    assert face_measurements == pytest.approx(np.array(EXPECTED_VALUES), abs=TOLERANCE), FAILURE_MESSAGE
    assert RESULTS_REVISION == EXPECTED_REVISION, "update EXPECTED_REVISION and EXPECTED_VALUES with the revision"


@pytest.mark.parametrize("old_revision", [None, RESULTS_REVISION - 1])
def test_a_table_of_another_revision_is_recomputed_but_not_narrowed(tmp_path, old_revision):
    command = "run", DEMO_VIDEO, "-o", tmp_path, "--end"
    run_facetrail(*command, 0.4)
    [manifest_path] = tmp_path.glob("_facetrail/*.record")
    manifest = json.loads(manifest_path.read_text())
    del manifest["settings"]["results_revision"]
    if old_revision is not None:
        manifest["settings"]["results_revision"] = old_revision
    manifest_path.write_text(json.dumps(manifest))
    assert b"--end would drop" in run_facetrail(*command, 0.2, expected_status=1).stderr
    assert b"1 done, 0 skipped" in run_facetrail(*command, 0.4).stderr
    assert b"0 done, 1 skipped" in run_facetrail(*command, 0.4).stderr
