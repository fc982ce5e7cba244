"""The metrics and the report of `facetrail eval`."""

import json

import cv2
import numpy as np
import pytest

from facetrail.align.alignment_records import make_alignment_dtype
from facetrail.core.errors import UsageError
from facetrail.core.schemes import load_scheme
from facetrail.engine.pipeline import Pipeline
from facetrail_train.cli import evaluate
from facetrail_train.data.labels import LabeledFaces
from facetrail_train.evaluation.metrics import Evaluation, compute_metrics
from support.astronaut import compute_pipeline_rows, render_astronaut, write_pts
from support.training import DEFAULT_MODEL

SCHEME = load_scheme("ibug68")


def test_metrics_match_hand_computed_values():
    true_px = np.zeros((2, 68, 2))
    true_px[:, SCHEME.left_eye, 0] = 40
    true_px[:, 45, 0] = 100
    true_px[:, 8, 1] = 200
    true_px[:, 0] = np.nan
    true_visibility = np.full((2, 68), np.nan)
    true_visibility[0, 1:6] = 0, 0, 0, 0, 1
    labels = LabeledFaces(
        np.zeros(2), true_px, true_visibility, np.array([[3, -20, 0], [np.nan] * 3]), np.zeros(2, bool)
    )
    alignments = np.zeros(2, make_alignment_dtype(68))
    alignments["points_px"] = np.nan_to_num(true_px) + np.array([[[2, 0]], [[6, 8]]])
    alignments["rotation"] = np.eye(3)
    alignments["visibility"][0, 2:5] = 1
    alignments["quality"] = 0.95, 0.25
    metrics = compute_metrics(Evaluation(labels, 2, {"trees": alignments}), SCHEME)
    assert metrics["nme_percent"]["trees"] == {"pupils": 12, "corners": 6, "height": 3}
    assert (metrics["auc_percent"], metrics["failure_percent"]) == (37.5, 50)
    assert (metrics["hidden"]["precision_percent"], metrics["hidden"]["recall_percent"]) == (50, 25)
    assert metrics["hidden"]["recall_at_precision_80_percent"] == 100
    assert metrics["quality"] == {
        "mean": 0.6,
        "faces_with_error_from_percent": {"5": 1, "8": 1},
        "of_those_in_lowest_tenth": {"5": 1, "8": 1},
        "reliability": [{"given": 0.25, "good": 0, "count": 1}, {"given": 0.95, "good": 1, "count": 1}],
    }
    assert metrics["pose_error_deg"] == {"pitch": 3, "yaw": 20, "roll": 0}
    assert metrics["nme_height_by_yaw"] == {"0-15": 5, "15-30": 1, "30-60": None, "60-90": None}


@pytest.mark.parametrize("use_detector", [False, True])
def test_a_model_has_a_small_error_on_its_own_predictions(tmp_path, use_detector):
    write_pts(
        tmp_path / "a$_$.pts",
        compute_pipeline_rows(Pipeline(DEFAULT_MODEL, "cpu"), [render_astronaut()[0]]).points_px[0],
    )
    evaluate([tmp_path], tmp_path / "report", detector=use_detector)
    errors = json.loads((tmp_path / "report" / "figures.json").read_text())["nme_percent"]
    assert errors["trees"]["corners"] < 1.5 < errors["rigid"]["corners"]
    assert cv2.imread(str(tmp_path / "report" / "worst.png")).std() > 10
    with pytest.raises(UsageError, match="already exists"):
        evaluate([tmp_path], tmp_path / "report")
