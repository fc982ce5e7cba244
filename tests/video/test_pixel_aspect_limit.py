"""A pixel aspect so extreme that no face would be detected is rejected."""

from fractions import Fraction

import pytest

from facetrail import InputError
from facetrail.video.reader import open_video
from support.clips import create_quadrant_image, write_clip


@pytest.mark.parametrize("rotation", [None, (90, False)])
@pytest.mark.parametrize("ratio", ["200:1", "1:200", "20:1", "1:20"])
def test_extreme_aspect_is_rejected_with_its_ratio(tmp_path, ratio, rotation):
    path = write_clip(
        tmp_path / "a.mp4",
        [create_quadrant_image(320, 240)],
        pixel_aspect=Fraction(ratio.replace(":", "/")),
        display_rotation=rotation,
    )
    with pytest.raises(InputError, match=f"a.mp4: its pixel aspect of {ratio} "), open_video(path):
        pass


def test_size_limit_applies_to_the_displayed_size(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [create_quadrant_image(4200, 16)], pixel_aspect=Fraction(2))
    with pytest.raises(InputError, match="displayed size of 8400x16, over the limit"), open_video(path):
        pass


def test_widest_standard_aspect_is_accepted(tmp_path):
    with open_video(write_clip(tmp_path / "a.mp4", [create_quadrant_image()], pixel_aspect=Fraction(32, 11))) as video:
        assert video.info.pixel_aspect == pytest.approx(32 / 11)
