"""Painting masks on an image's planes and on its alpha."""

import numpy as np

from facetrail.tools.clips import MaskStyle
from facetrail.tools.clips.masks import FILL_LEVEL, Mask, apply_masks
from facetrail.video.yuv import convert_rgb_to_yuv, convert_yuv_to_rgb

ROI = np.array([120, 120, 100, 0.3])


def create_noise():
    """Return a uint8 [240, 240, 3] image of uniform noise, which is identical in every call."""
    return np.random.default_rng(0).integers(0, 256, (240, 240, 3), np.uint8)


def mask_rgb(rgb, mask, style, exempt_rois=()):
    """Return `rgb` [H, W, 3] with `mask` applied in `style`. `exempt_rois` are passed to `apply_masks`."""
    return convert_yuv_to_rgb(apply_masks(convert_rgb_to_yuv(rgb), [mask], exempt_rois, 1, style))


def test_a_blur_keeps_nothing_but_a_few_mean_colors():
    image = create_noise()
    shuffled_image = image.copy()
    shuffled_image[110:130, 110:130] = image[110:130, 110:130][::-1, ::-1]
    np.testing.assert_allclose(
        *(mask_rgb(rgb, Mask(ROI, True), MaskStyle.BLUR) for rgb in (image, shuffled_image)), atol=1
    )


def test_only_an_unconfirmed_mask_leaves_out_an_exempt_face():
    exempt_rois = [np.array([100, 120, 40, 0])]
    exempt_pixels = np.s_[107:133, 88:112]
    unmasked_rgb = convert_yuv_to_rgb(convert_rgb_to_yuv(create_noise()))
    unconfirmed_rgb = mask_rgb(create_noise(), Mask(ROI, False), MaskStyle.FILL, exempt_rois)
    np.testing.assert_array_equal(unconfirmed_rgb[exempt_pixels], unmasked_rgb[exempt_pixels])
    assert (unconfirmed_rgb[100:140, 135:170] == FILL_LEVEL).all()
    confirmed_rgb = mask_rgb(create_noise(), Mask(ROI, True), MaskStyle.FILL, exempt_rois)
    assert (confirmed_rgb[exempt_pixels] == FILL_LEVEL).all()


def test_the_source_planes_are_not_modified():
    """They may be a decoder's reference frame."""
    image = convert_rgb_to_yuv(create_noise())
    apply_masks(image, [Mask(ROI, True)], [], 1, MaskStyle.FILL)
    np.testing.assert_equal(image.planes, convert_rgb_to_yuv(create_noise()).planes)


def test_alpha_loses_its_detail_under_a_mask_but_keeps_wide_erased_areas():
    alpha = np.full((240, 240), 255, np.uint8)
    alpha[:, :90] = 0
    alpha[110:120, 130:150] = 0  # as an eye would be
    masked_alpha = apply_masks(
        convert_rgb_to_yuv(create_noise(), alpha), [Mask(ROI, True)], [], 1, MaskStyle.BLUR
    ).alpha
    assert not masked_alpha[:, :90].any()
    assert np.abs(np.diff(masked_alpha[100:130, 140].astype(int))).max() <= 2
    assert masked_alpha[115, 140] > 200
