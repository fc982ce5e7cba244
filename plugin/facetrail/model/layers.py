"""The torch layers that all networks are built from."""

import torch
from torch import Tensor, nn


def normalize_pixels(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uint8 `images` [N, H, W, C] as `dtype` [N, C, H, W] from -2 to 2, in channels-last memory format."""
    return (images.permute(0, 3, 1, 2).to(dtype) - 128.0) / 64.0


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, padding: int | None = None
) -> nn.Sequential:
    """Return a convolution with batch normalization and ReLU. The default `padding` is (kernel_size - 1) // 2."""
    if padding is None:
        padding = (kernel_size - 1) // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions with an identity shortcut. The attribute names are stored in models."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The two convolution blocks, in the order in which they are applied.
        self.first = make_conv_block(channels, channels)
        self.second = make_conv_block(channels, channels)[:2]  # without the ReLU, which follows the addition

    def forward(self, features: Tensor) -> Tensor:
        """Return the block's output, which has the shape of `features` [N, channels, H, W]."""
        return torch.relu(features + self.second(self.first(features)))
