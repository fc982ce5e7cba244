"""Learning the 3D mean face from 2D labels."""

import numpy as np
from scipy.spatial.transform import Rotation

from facetrail.core.schemes import load_scheme
from facetrail.engine.pipeline import Pipeline
from facetrail_train.data.labels import LabeledFaces
from facetrail_train.data.mean_face import learn_mean_face
from support.training import DEFAULT_MODEL


def test_the_3d_face_is_recovered_from_projections_with_missing_points():
    true_face_mm = Pipeline(DEFAULT_MODEL, "cpu").aligner.cascade.face_mm[:68]
    rng = np.random.default_rng(0)
    pose_deg = rng.normal(0, [12, 30, 10], (300, 3))
    points_px = (true_face_mm @ Rotation.from_euler("XYZ", pose_deg, degrees=True).as_matrix().mT)[..., :2] * 1.7 + 200
    points_px[50:][rng.random((250, 68)) < 0.2] = np.nan
    labels = LabeledFaces(np.zeros(300), points_px, np.ones((300, 68)), pose_deg, np.zeros(300))
    assert np.abs(learn_mean_face(labels, load_scheme("ibug68")) - true_face_mm).mean() < 1
