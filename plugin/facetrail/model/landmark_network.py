"""The landmark networks: U-Nets that output a heatmap for each landmark.

Their keyword arguments and the attribute names of their layers are stored in models. Array shapes use N for the batch
size, L for the number of landmarks, S for a crop's side, C for its channel count and M for a heatmap's side.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from facetrail.model.layers import ResidualBlock, make_conv_block, normalize_pixels

# The channels that each cell of the deepest feature map contributes to the summary vector's input.
SUMMARY_CELL_CHANNELS = 64


class LandmarkNetwork(nn.Module):
    """The base class of the landmark networks, with the heads for heatmaps, visibility and the face score."""

    input_channel_count = 3  # the channels of an input crop

    def __init__(self, landmark_count: int, summary_channels: int) -> None:
        super().__init__()
        # The heads that map the summary vector to a visibility logit for each landmark, and to the face logit.
        self.visibility = nn.Linear(summary_channels, landmark_count)
        self.score = nn.Sequential(nn.Linear(summary_channels, 64), nn.ReLU(), nn.Linear(64, 1))

    def extract_features(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, L + 1, M, M] and summary vectors [N, summary_channels] of uint8 `crops` [N, S, S, C].

        The first L channels are the heatmaps' logits. The last is a visibility logit, low where the face is occluded.
        """
        raise NotImplementedError

    def apply_heads(self, logits: Tensor, summary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return heatmaps [N, L, M, M] that each sum to 1, visibility logits [N, L] and face logits [N], in float32.

        `logits` and `summary` are the outputs of `extract_features`.
        """
        flat_logits = logits.flatten(2).float()
        heatmaps = flat_logits[:, :-1].softmax(2)
        # The expectation of the visibility channel under each landmark's heatmap.
        local_visibility_logits = (heatmaps.detach() @ flat_logits[:, -1].unsqueeze(2)).squeeze(2)
        visibility_logits = self.visibility(summary).float() + local_visibility_logits
        return (
            heatmaps.reshape(-1, self.visibility.out_features, *logits.shape[2:]),
            visibility_logits,
            self.score(summary).float().squeeze(1),
        )

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the heatmaps [N, L, M, M], visibility [N, L] and face scores [N] of uint8 `crops` [N, S, S, C]."""
        heatmaps, visibility_logits, face_logits = self.apply_heads(*self.extract_features(crops))
        return heatmaps, torch.sigmoid(visibility_logits), torch.sigmoid(face_logits)


class CompactNetwork(LandmarkNetwork):
    """A U-Net whose heatmaps have a quarter of the crop's side.

    `encoder_channels` has the stem's width and then each level's, and each of them halves the resolution.
    `encoder_blocks` has each level's number of residual blocks. `decoder_channels` runs from coarse to fine.
    """

    def __init__(
        self,
        landmark_count: int,
        crop_px: int,
        encoder_channels: Sequence[int],
        encoder_blocks: Sequence[int],
        decoder_channels: Sequence[int],
        summary_channels: int,
    ) -> None:
        super().__init__(landmark_count, summary_channels)
        self.stem = make_conv_block(self.input_channel_count, encoder_channels[0], kernel_size=4, stride=2)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                make_conv_block(in_channels, out_channels, stride=2),
                *(ResidualBlock(out_channels) for _ in range(block_count)),
            )
            for (in_channels, out_channels), block_count in zip(pairwise(encoder_channels), encoder_blocks, strict=True)
        )
        skip_channels = list(encoder_channels[-2:0:-1])
        coarse_channels = [encoder_channels[-1], *decoder_channels[:-1]]
        # 1 x 1 convolutions that project each coarser feature map to the channel count of its skip connection.
        self.narrow = nn.ModuleList(
            make_conv_block(in_channels, out_channels, kernel_size=1)
            for in_channels, out_channels in zip(coarse_channels, skip_channels, strict=True)
        )
        self.decoder = nn.ModuleList(
            make_conv_block(in_channels, out_channels)
            for in_channels, out_channels in zip(skip_channels, decoder_channels, strict=True)
        )
        # The heatmap head: a channel of logits for each landmark, and a last one for visibility.
        self.maps = nn.Conv2d(decoder_channels[-1], landmark_count + 1, kernel_size=1)
        bottleneck_side = crop_px >> len(encoder_channels)
        # Maps the deepest feature map to the summary vector, a global feature vector of the crop.
        self.summary = nn.Sequential(
            make_conv_block(encoder_channels[-1], SUMMARY_CELL_CHANNELS, kernel_size=1),
            nn.Flatten(),
            nn.Linear(SUMMARY_CELL_CHANNELS * bottleneck_side**2, summary_channels),
            nn.ReLU(),
        )

    def extract_features(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, L + 1, S / 4, S / 4] and summary vectors of uint8 `crops` [N, S, S, C]."""
        feature_map = self.stem(normalize_pixels(crops, self.maps.weight.dtype))
        encoder_outputs = []
        for encoder_level in self.encoder:
            feature_map = encoder_level(feature_map)
            encoder_outputs.append(feature_map)
        summary = self.summary(feature_map)
        for projection, decoder_level, skip in zip(self.narrow, self.decoder, encoder_outputs[-2::-1], strict=True):
            feature_map = decoder_level(functional.interpolate(projection(feature_map), scale_factor=2.0) + skip)
        return self.maps(feature_map), summary


class TrackingNetwork(CompactNetwork):
    """The small network for the frames between keyframes. It reads luma, and outputs each heatmap's centroid."""

    input_channel_count = 1

    def __init__(self, landmark_count: int, crop_px: int, **network_config: Any) -> None:
        super().__init__(landmark_count, crop_px, **network_config)
        self.heatmap_side = crop_px // 4

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the shapes [N, L, 3] and face scores [N] of luma `crops`, uint8 [N, S, S, 1].

        A shape has each landmark's x and y, normalized by the crop's side, and its visibility.
        """
        heatmaps, visibility, scores = super().forward(crops)
        side = self.heatmap_side
        cell_centers = (torch.arange(side, device=heatmaps.device) + 0.5) / side
        cell_coordinates = torch.stack([cell_centers.repeat(side), cell_centers.repeat_interleave(side)], dim=1)
        centroids = heatmaps.flatten(2) @ cell_coordinates
        return torch.cat([centroids, visibility.unsqueeze(2)], 2), scores


class PaperNetwork(LandmarkNetwork):
    """The U-Net of the 3DDE paper: a constant width, a level for each halving down to 1 x 1, and full-size heatmaps."""

    def __init__(self, landmark_count: int, crop_px: int, channels: int) -> None:
        super().__init__(landmark_count, channels)
        self.sides_px = [crop_px >> level for level in range(crop_px.bit_length())]  # of each level's feature map
        self.stem = make_conv_block(3, channels)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                make_conv_block(channels, channels, kernel_size=2 + side_px % 2, stride=2, padding=0),
                make_conv_block(channels, channels),
            )
            for side_px in self.sides_px[:-1]
        )
        self.decoder = nn.ModuleList(make_conv_block(2 * channels, channels) for _ in self.encoder)
        # The heatmap head: a channel of logits for each landmark, and a last one for visibility.
        self.maps = nn.Conv2d(channels, landmark_count + 1, kernel_size=1)

    def extract_features(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, L + 1, S, S] and summary vectors [N, channels] of uint8 `crops` [N, S, S, 3]."""
        encoder_outputs = [self.stem(normalize_pixels(crops, self.maps.weight.dtype))]
        for encoder_level in self.encoder:
            encoder_outputs.append(encoder_level(encoder_outputs[-1]))
        feature_map = encoder_outputs[-1]
        skips = encoder_outputs[-2::-1]
        for decoder_level, skip, side_px in zip(self.decoder, skips, self.sides_px[-2::-1], strict=True):
            upsampled = functional.interpolate(feature_map, (side_px, side_px))
            feature_map = decoder_level(torch.cat([upsampled, skip], 1))
        return self.maps(feature_map), encoder_outputs[-1].flatten(1)


def build_landmark_network(landmark_count: int, kind: str = "compact", **network_config: Any) -> LandmarkNetwork:
    """Return an untrained network of `kind`, "compact" or "paper", with the constructor arguments `network_config`.

    Raise ValueError for any other `kind`.
    """
    network_classes = {"compact": CompactNetwork, "paper": PaperNetwork}
    if kind not in network_classes:
        raise ValueError(f"kind {kind!r} is not one of {', '.join(network_classes)}")
    return network_classes[kind](landmark_count, **network_config)
