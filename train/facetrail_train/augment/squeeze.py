"""Simulates blinks and lip motion by warping, so that a network can't infer one part of a face from the others."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from facetrail_train.augment.transforms import make_pixel_grid

INVERSION_ITERATION_COUNT = 12  # The fixed-point iterations that invert the warp for the points.


def squeeze_vertically(
    images: Tensor, points_px: Tensor, centers_px: Tensor, sigmas_px: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `images` [N, C, S, S] and `points_px` [N, L, 2], warped towards the rows of `centers_px` [N, K, 2].

    `sigmas_px` [N, 2] is the warp's Gaussian extent in x and y. A negative `strength` [N] stretches instead, and
    above 2.2 the warp is not invertible.
    """
    sigma_x_px, sigma_y_px = sigmas_px[:, None, None].unbind(3)
    strength = strength[:, None, None]
    side_px = images.shape[3]
    center_coordinates = [center[:, None, None].unbind(3) for center in centers_px.unbind(1)]

    def compute_source_y(x: Tensor, y: Tensor) -> Tensor:
        """Return the row of the input that the output pixel (x, y) is sampled from."""
        source_y = y
        for center_x, center_y in center_coordinates:
            displacement = strength * (y - center_y) * (-0.5 * ((y - center_y) / sigma_y_px) ** 2).exp()
            source_y = source_y + displacement * (-0.5 * ((x - center_x) / sigma_x_px) ** 2).exp()
        return source_y

    x, y = make_pixel_grid(side_px)
    sampling_grid = (
        torch.stack(torch.broadcast_tensors(x, compute_source_y(x, y)), 3).add_(0.5).mul_(2 / side_px).sub_(1)
    )
    point_x, point_y = points_px.split(1, 2)
    warped_y = point_y
    for _ in range(INVERSION_ITERATION_COUNT):
        warped_y = warped_y + (point_y - compute_source_y(point_x, warped_y)) / (1 + strength.clamp(0))
    return grid_sample(images, sampling_grid, padding_mode="border", align_corners=False), torch.cat(
        [point_x, warped_y], 2
    )
