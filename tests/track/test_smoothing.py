"""Temporal smoothing of synthetic tracks."""

import numpy as np
import pytest

from facetrail.align.cascade import Cascade
from facetrail.core.types import NO_FACE, Rows
from facetrail.model.bundle import find_model
from facetrail.track.smoothing import RADIUS_FRAMES, smooth_tracks
from facetrail_kernels.device import CPU

FACE_PX = Cascade.load(find_model("default").path / "cascade.safetensors", CPU).face_mm[:68, :2] + 300
JITTER_PX = 0.2  # the eye corners are 90 px apart
UPPER_LIDS = [37, 38, 43, 44]
LOWER_LIP = [55, 56, 57, 58, 59, 65, 66, 67]


def make_static_track(times_s):
    """Return the rows of one motionless, fully visible face without pupils, at `times_s` [N]."""
    row_count = len(times_s)
    return Rows(
        frame=np.arange(row_count),
        time_s=np.asarray(times_s, float),
        face_id=np.zeros(row_count, np.int32),
        score=np.ones(row_count, np.float32),
        points_px=np.repeat(FACE_PX[None], row_count, 0),
        visibility=np.ones((row_count, 68), np.float32),
        angles_deg=np.zeros((row_count, 3), np.float32),
        place_mm=np.full((row_count, 3), 600, np.float32),
        quality=np.ones(row_count, np.float32),
        pupils_px=np.full((row_count, 2, 2), np.nan, np.float32),
        shot=np.zeros(row_count, np.int32),
    )


def add_jitter(rows):
    """Return `rows` with Gaussian noise of JITTER_PX added to the landmarks."""
    noise_px = np.random.default_rng(0).normal(0, JITTER_PX, rows.points_px.shape)
    return rows._replace(points_px=(rows.points_px + noise_px).astype(np.float32))


def smooth_in_batches(rows, batch_size=15):
    """Return `rows` smoothed as a stream of batches of `batch_size` rows."""
    batches = (
        rows.take(slice(start_index, start_index + batch_size)) for start_index in range(0, len(rows.frame), batch_size)
    )
    return Rows.join(smooth_tracks(batches))


def test_jitter_is_removed_without_lag_at_irregular_timestamps():
    rows = make_static_track(np.random.default_rng(0).uniform(0.01, 0.06, 150).cumsum())
    rows.points_px[..., 0] += 200 * np.sin(2 * rows.time_s)[:, None]
    assert (smooth_in_batches(add_jitter(rows)).points_px - rows.points_px).std() < 0.5 * JITTER_PX


@pytest.mark.parametrize("rate_hz", [15, 30, 120])
def test_a_blink_keeps_its_amplitude(rate_hz):
    rows = make_static_track(np.arange(2 * rate_hz) / rate_hz)
    rows.points_px[:, UPPER_LIDS, 1] += 6 * np.exp(-0.5 * ((rows.time_s[:, None] - 1) / 0.04) ** 2)
    noisy_rows = add_jitter(rows)
    peak_index = rate_hz
    expected_px = (noisy_rows.points_px - FACE_PX)[peak_index, UPPER_LIDS, 1].mean()
    amplitude_px = (smooth_in_batches(noisy_rows).points_px - FACE_PX)[peak_index, UPPER_LIDS, 1].mean()
    assert amplitude_px == pytest.approx(expected_px, rel=0.05)


@pytest.mark.parametrize("syllable_rate_hz", [2, 4, 7])
def test_speech_keeps_its_amplitude(syllable_rate_hz):
    rows = make_static_track(np.arange(120) / 30)
    wave = np.sin(2 * np.pi * syllable_rate_hz * rows.time_s)
    rows.points_px[:, LOWER_LIP, 1] += 3 * wave[:, None]
    lip_px = smooth_in_batches(add_jitter(rows)).points_px[:, LOWER_LIP, 1].mean(1)
    assert np.polyfit(wave, lip_px, 1)[0] == pytest.approx(3, rel=0.08)


def test_an_occluded_landmark_has_little_weight():
    errors_px = []
    for visibility in (1, 0):
        rows = make_static_track(np.arange(31) / 30)
        rows.points_px[15, 8, 1] += 1
        rows.visibility[15, 8] = visibility
        errors_px.append(smooth_in_batches(rows).points_px[14, 8, 1] - FACE_PX[8, 1])
    visible_error_px, occluded_error_px = errors_px
    assert occluded_error_px < 0.2 * visible_error_px


@pytest.mark.parametrize("gap_face_id", [NO_FACE, 1])
def test_smoothing_does_not_cross_a_gap(gap_face_id):
    rows = make_static_track(np.arange(40) / 30)
    rows.face_id[20] = gap_face_id
    rows.points_px[20] = np.nan if gap_face_id == NO_FACE else FACE_PX - 0.3
    rows.points_px[21:] += 0.3
    np.testing.assert_allclose(smooth_in_batches(rows).points_px, rows.points_px, atol=1e-3)


def test_roll_is_smoothed_across_the_wraparound_at_180_degrees():
    rows = make_static_track(np.arange(40) / 30)
    rows.angles_deg[:, 2] = [179.7, -179.7] * 20
    assert np.abs(smooth_in_batches(rows).angles_deg[5:-5, 2]).min() > 179.95


@pytest.mark.parametrize("frame_interval_s", [0, 0.001, 1 / 30, 5])
def test_the_result_is_independent_of_the_batch_size_and_the_buffer_is_bounded(frame_interval_s):
    rows = add_jitter(make_static_track(np.arange(300) * frame_interval_s))
    output_batches = []

    def iter_input_batches():
        """Yield `rows` in batches, and check before each that few of the earlier rows are still buffered."""
        for start_index in range(0, 300, 7):
            assert start_index - sum(len(batch.frame) for batch in output_batches) <= RADIUS_FRAMES
            yield rows.take(slice(start_index, start_index + 7))

    for batch in smooth_tracks(iter_input_batches()):
        output_batches.append(batch)
    expected_px = smooth_in_batches(rows, 300).points_px
    np.testing.assert_allclose(Rows.join(output_batches).points_px, expected_px, atol=1e-3, equal_nan=False)


def test_the_drift_of_a_static_face_between_keyframes_is_reduced():
    rows = make_static_track(np.arange(300) / 30)
    keyframe_errors_px = np.random.default_rng(0).normal(0, JITTER_PX / 2, (68 * 2, 11))
    drift_px = np.array([np.interp(rows.time_s, np.arange(11), errors_px) for errors_px in keyframe_errors_px])
    drift_px = drift_px.T.reshape(-1, 68, 2)
    smoothed_rows = smooth_in_batches(rows._replace(points_px=(rows.points_px + drift_px).astype(np.float32)))
    assert (smoothed_rows.points_px - rows.points_px).std() < 0.85 * drift_px.std()


def test_pupil_jitter_is_removed_and_a_saccade_is_preserved():
    rows = make_static_track(np.arange(100) / 25)
    rows.pupils_px[:] = FACE_PX[36:48].reshape(2, 6, 2).mean(1)
    rows.pupils_px[50:, :, 0] += 5
    noise_px = np.random.default_rng(1).normal(0, JITTER_PX, rows.pupils_px.shape)
    noisy_rows = add_jitter(rows)._replace(pupils_px=(rows.pupils_px + noise_px).astype(np.float32))
    errors_px = smooth_in_batches(noisy_rows).pupils_px - rows.pupils_px
    assert errors_px[:20].std() < 0.5 * JITTER_PX
    assert np.abs(errors_px).max() < 1
