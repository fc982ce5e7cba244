"""Margins and bridges of masks."""

import numpy as np
import pytest

from facetrail.tools.clips.mask_timeline import Boundary, FrameHeads, Head, iter_frame_masks


def create_head(x_px=0, is_confirmed=True, **fields):
    """Return a Head with an upright 50 px ROI at (`x_px`, 0). `fields` are further fields of Head."""
    return Head(np.array([x_px, 0, 50.0, 0]), is_confirmed, **fields)


def compute_masks(heads_by_frame, boundaries_by_frame=None, rate_hz=25, frame_count=100):
    """Run `iter_frame_masks` on `frame_count` frames at `rate_hz`, and return {frame index: list of masks}.

    `heads_by_frame` maps a frame index to its one Head, and `boundaries_by_frame` to its Boundary. Frames without masks
    are omitted from the result.
    """
    boundaries_by_frame = boundaries_by_frame or {}
    frames = [
        FrameHeads(
            frame_index / rate_hz,
            boundaries_by_frame.get(frame_index, Boundary.NONE),
            [heads_by_frame[frame_index]] if frame_index in heads_by_frame else [],
        )
        for frame_index in range(frame_count)
    ]
    masked_frames = list(iter_frame_masks(frames))
    assert len(masked_frames) == frame_count
    return {
        frame_index: masked_frame.masks for frame_index, masked_frame in enumerate(masked_frames) if masked_frame.masks
    }


def test_a_margin_lies_on_each_side_and_only_a_cut_ends_it():
    heads_by_frame = {50: create_head()}
    assert list(compute_masks(heads_by_frame)) == list(range(43, 58))
    assert list(compute_masks(heads_by_frame, {48: Boundary.CUT, 52: Boundary.CUT})) == [48, 49, 50, 51]


def test_a_margin_is_at_least_one_frame():
    assert list(compute_masks({50: create_head()}, rate_hz=0.1)) == [49, 50, 51]


def test_a_confirmed_head_has_longer_margins_if_it_is_gradual_or_beside_a_transition():
    assert list(compute_masks({50: create_head(is_gradual=True)}, rate_hz=10.2)) == list(range(30, 71))
    assert list(compute_masks({50: create_head()}, {55: Boundary.TRANSITION}, rate_hz=10.2)) == list(range(40, 61))
    assert list(compute_masks({50: create_head(is_confirmed=False, is_gradual=True)})) == list(range(43, 58))


def test_a_gap_in_a_track_is_interpolated_up_to_two_seconds():
    head_before_gap = create_head(0, track_id=3)
    head_after_gap = create_head(400, track_id=3)
    [mask] = compute_masks({20: head_before_gap, 60: head_after_gap})[40]
    assert mask.roi[0] == pytest.approx(200)
    assert 40 not in compute_masks({10: head_before_gap, 70: head_after_gap})


def test_heads_without_ids_are_bridged_only_if_they_are_near():
    assert 40 in compute_masks({20: create_head(0), 60: create_head(20)})
    assert 40 not in compute_masks({20: create_head(0), 60: create_head(400)})


def test_one_confirmed_head_confirms_its_bridges_and_margins():
    masks = compute_masks({20: create_head(is_confirmed=False), 50: create_head()})
    assert list(masks) == list(range(13, 58))
    assert all(mask.is_confirmed for frame_masks in masks.values() for mask in frame_masks)
    assert not compute_masks({20: create_head(is_confirmed=False)})[20][0].is_confirmed


def test_lookahead_is_a_bounded_frame_count_even_if_timestamps_repeat():
    frames = iter([FrameHeads(0.0, Boundary.NONE, [])] * 5000)
    next(iter_frame_masks(frames))
    assert len(list(frames)) > 2500
