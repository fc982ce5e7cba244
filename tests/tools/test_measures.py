"""The summaries (measures, blinks and tracks) of synthetic faces."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from facetrail import export
from facetrail.tools.export.track_extents import MAX_SAMPLE_COUNT
from facetrail.tools.export.tracks import compute_track_statistics
from support.synthetic_tables import EYE_SLICES, make_face_track, save_synthetic_table


@pytest.fixture
def export_summary(tmp_path):
    """Return a function that saves `tracks` as a table, and returns its summary `target` as a data frame."""

    def export_tracks(target, *tracks):
        table = save_synthetic_table(tmp_path / "table.parquet", *tracks)
        [path] = export(table, target, tmp_path / "summary.parquet", overwrite=True).paths
        return pd.read_parquet(path)

    return export_tracks


def test_openness_is_height_over_width_at_any_roll(export_summary):
    rows = make_face_track(2, jitter_px=0)
    rows.points_px[:, 36:42] = [[0, 0], [10, -5], [20, -5], [30, 0], [20, 4], [10, 4]]
    rows.points_px[:, 60:68] = [[0, 50], [10, 45], [20, 45], [30, 45], [40, 50], [30, 65], [20, 65], [10, 65]]
    rows.points_px[1] = 2 * rows.points_px[1] @ [[0.6, 0.8], [-0.8, 0.6]]
    np.testing.assert_allclose(
        export_summary("measures", rows)[["right_eye_open", "mouth_open"]], [[0.3, 0.5]] * 2, 1e-4
    )


def test_angles_are_continuous_through_a_profile(export_summary):
    rows = make_face_track(21)
    expected_deg = np.column_stack([np.arange(80, 101), [10] * 21, [-5] * 21])
    rows.angles_deg[:] = Rotation.from_euler("YXZ", expected_deg, degrees=True).as_euler("XYZ", degrees=True)
    assert np.ptp(rows.angles_deg[:, 0]) > 60
    np.testing.assert_allclose(
        export_summary("measures", rows)[["turn_deg", "nod_deg", "tilt_deg"]], expected_deg, atol=0.01
    )


def test_occluded_or_averted_eye_gives_no_value_and_no_blink(export_summary):
    rows = make_face_track(150, blink_frames=[25, 75, 125])
    rows.visibility[20:31, 36:48] = 0.1
    rows.visibility[50:100, EYE_SLICES[1]] = 0.1
    rows.angles_deg[100:, 1] = 80
    rows.quality[1] = 0.1
    is_missing = export_summary("measures", rows)[["right_eye_open", "left_eye_open"]].isna().to_numpy()
    assert is_missing[1].all()
    assert is_missing[[0, 25, 75, 125]].tolist() == [[False, False], [True, True], [False, True], [True, True]]
    assert [round(frame) for frame in export_summary("blinks", rows).eval("(start_frame + end_frame) / 2")] == [75]


@pytest.mark.parametrize("rate_hz", [10, 25, 120])
@pytest.mark.parametrize("eye_openness", [0.5, 1.3])
def test_blinks_are_detected_at_any_openness_and_frame_rate(export_summary, rate_hz, eye_openness):
    blink_times_s = np.array([1, 1.6, 4, 9])
    blinks = export_summary("blinks", make_face_track(10 * rate_hz, rate_hz, blink_times_s * rate_hz, eye_openness))
    np.testing.assert_allclose((blinks.start_s + blinks.end_s) / 2, blink_times_s, atol=0.03)
    np.testing.assert_allclose(blinks.depth, 0.8, atol=0.05)


def test_jitter_and_prolonged_closure_are_not_blinks(export_summary):
    assert export_summary("blinks", make_face_track(2000, jitter_px=0.3)).empty
    assert export_summary("blinks", make_face_track(200, eye_openness=np.repeat([1, 0.2, 0.2, 1], 50))).empty


def test_metrics_of_a_long_track_are_independent_of_batching_and_take_bounded_memory():
    rows = make_face_track(9000, blink_frames=range(31, 9000, 71))
    batches = [rows.take(slice(start_index, start_index + 100)) for start_index in range(0, 9000, 100)]
    [unbatched_track] = compute_track_statistics([rows], pixel_aspect=1).values()
    [batched_track] = compute_track_statistics(batches, pixel_aspect=1).values()
    assert batched_track.blinks == unbatched_track.blinks
    assert len(batched_track.blinks) == 127
    assert batched_track.metrics == unbatched_track.metrics
    assert len(batched_track.samples) <= MAX_SAMPLE_COUNT


def test_track_metrics_have_the_expected_values(export_summary):
    rows = make_face_track(500, blink_frames=[50, 150, 400])
    other_rows = make_face_track(500, face_id=1, center_px=(100, 100))
    rows.angles_deg[:, 1] = np.arange(500) / 25
    rows.visibility[:, :17] = 0
    rows.shot[:] = other_rows.shot[:] = 3
    track = export_summary("tracks", rows.take(np.r_[:200, 210:300, 310:500]), other_rows).iloc[0]
    expected = {"shot": 3, "gaps": 2, "frames": 480, "quality": 0.9, "hidden_share": 0.25, "turn_deg": 10}
    expected |= {"turn_sd_deg": 5.9, "nod_sd_deg": 0, "off_lens_deg": 19, "movement_deg_s": 1, "blinks_a_minute": 9.4}
    assert track[list(expected)].to_dict() == pytest.approx(expected, rel=0.02, abs=1e-3)
    assert track.size_px == pytest.approx(rows.box_px[0, 2:].max(), abs=0.5)


def test_summary_of_a_run_is_one_file_and_may_be_in_its_directory(tmp_path):
    for video_stem in "ab":
        save_synthetic_table(
            tmp_path / f"{video_stem}.parquet", make_face_track(50, blink_frames=[20]), video=video_stem
        )
    for target in ("tracks", "blinks", "measures"):
        export_result = export(tmp_path, target, tmp_path)
        assert export_result.is_complete
        assert set(pd.read_csv(*export_result.paths).video) == {"a", "b"}
    assert len(pd.read_parquet(tmp_path)) == 100
