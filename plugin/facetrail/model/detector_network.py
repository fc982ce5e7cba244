"""The face detector's network. Its constructor arguments and attribute names are stored in models."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from facetrail.model.layers import ResidualBlock, make_conv_block, normalize_pixels

# The face logit's bias before training. It is negative because most cells contain no face.
INITIAL_FACE_LOGIT = -4


class DetectorNetwork(nn.Module):
    """A fully convolutional detector with one prediction for each cell of 8 x 8 pixels.

    `channels` has the channel counts of its feature maps at the strides 2, 4, 8 and 16.
    """

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        stride2_channels, stride4_channels, stride8_channels, stride16_channels = channels
        # The backbone, which maps the image to the feature map at stride 8.
        self.fine = nn.Sequential(
            make_conv_block(3, stride2_channels, kernel_size=4, stride=2),
            make_conv_block(stride2_channels, stride4_channels, stride=2),
            make_conv_block(stride4_channels, stride8_channels, stride=2),
            ResidualBlock(stride8_channels),
        )
        # The branch at stride 16, which enlarges the receptive field. Its output is upsampled and added to `fine`'s.
        self.context = nn.Sequential(
            make_conv_block(stride8_channels, stride16_channels, stride=2),
            ResidualBlock(stride16_channels),
            make_conv_block(stride16_channels, stride8_channels),
        )
        # The convolution that fuses the sum of those two feature maps.
        self.merge = make_conv_block(stride8_channels, stride8_channels)
        # The prediction head, whose 5 output channels `forward` documents.
        self.guess = nn.Conv2d(stride8_channels, out_channels=5, kernel_size=1)
        with torch.no_grad():
            self.guess.get_parameter("bias")[0] = INITIAL_FACE_LOGIT

    def forward(self, images: Tensor) -> Tensor:
        """Return float32 predictions [N, 5, H / 8, W / 8] for RGB `images`, uint8 [N, H, W, 3].

        H and W must be divisible by 16. The channels are the face logit, the center's offset in x and y in cells, the
        logarithm of the side in cells, and the roll in radians.
        """
        fine_features = self.fine(normalize_pixels(images, self.guess.weight.dtype))
        context_features = functional.interpolate(self.context(fine_features), scale_factor=2.0)
        return self.guess(self.merge(fine_features + context_features)).float()
