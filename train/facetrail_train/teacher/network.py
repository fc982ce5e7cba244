"""The teacher: a pretrained backbone, a small decoder, and a head for each annotation protocol."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig
from transformers.utils import logging

from facetrail.core.errors import UsageError
from facetrail.model.landmark_network import LandmarkNetwork
from facetrail.model.layers import ResidualBlock, make_conv_block, normalize_pixels
from facetrail_train.recipe import TeacherSettings

FEATURE_LEVEL_COUNT = 4  # The number of evenly spaced backbone layers that the decoder reads.
SUMMARY_CHANNELS = 256  # The size of the pooled feature vector that the heads read.
# The input normalization that such backbones are trained with.
IMAGENET_MEAN_RGB = (123.7, 116.3, 103.5)
IMAGENET_STD_RGB = (58.4, 57.1, 57.4)


def load_backbone(settings: TeacherSettings) -> nn.Module:
    """Return the pretrained `settings.backbone`, or raise UsageError. It reads only safetensors, and no remote code.

    It disables the warnings and progress bars of transformers for the process.
    """
    logging.set_verbosity_error()  # Otherwise transformers lists the unused weights of the classifier.
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(settings.backbone, trust_remote_code=False)
        layer_count = settings.layers or len(config.stage_names) - 1
        backbone_class: Any = MODEL_FOR_BACKBONE_MAPPING[type(config)]
        overrides = {"num_hidden_layers": settings.layers} if settings.layers else {}
        layer_indices = {
            math.ceil(layer_count * level / FEATURE_LEVEL_COUNT) for level in range(1, FEATURE_LEVEL_COUNT + 1)
        }
        # AutoBackbone would treat a directory as a name on the hub. Kernels are code that would be downloaded from it.
        return backbone_class.from_pretrained(
            settings.backbone, out_indices=sorted(layer_indices), use_safetensors=True, use_kernels=False, **overrides
        )
    except (OSError, ValueError, AttributeError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{settings.backbone}: transformers can't load it as a backbone ({cause})") from error


class TeacherNetwork(LandmarkNetwork):
    """A landmark network whose heatmaps have a quarter of the crop's side. Its attribute names are checkpoint keys."""

    mean: Tensor  # [3, 1, 1]: the mean of the backbone's input
    deviation: Tensor  # [3, 1, 1]: its standard deviation
    head_of: Tensor  # [protocols, L + 1, protocols]: one-hot, the head that each protocol uses for each output

    def __init__(self, settings: TeacherSettings, is_labeled: np.ndarray) -> None:
        """Build the network. `is_labeled` [protocols, L] marks the points that each annotation protocol labels.

        For any other point, a protocol uses the head of the first protocol that labels it.
        """
        protocol_count, point_count = is_labeled.shape
        channel_count = settings.channels
        super().__init__(point_count, SUMMARY_CHANNELS)
        self.backbone = load_backbone(settings)
        self._heatmap_side = settings.crop_px // 4
        with torch.no_grad():
            feature_maps = self.backbone(torch.zeros(1, 3, settings.crop_px, settings.crop_px)).feature_maps
        # A token covers many heatmap cells, so `spread` upsamples each feature map with a sub-pixel convolution.
        upscale_factors = [max(1, round(self._heatmap_side / 2 / feature_map.shape[3])) for feature_map in feature_maps]
        self.spread = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(feature_map.shape[1], channel_count * upscale_factor**2, 1), nn.PixelShuffle(upscale_factor)
            )
            for feature_map, upscale_factor in zip(feature_maps, upscale_factors, strict=True)
        )
        self.coarse = make_conv_block(channel_count, channel_count)
        self.detail = nn.Sequential(
            make_conv_block(3, channel_count // 4, kernel_size=4, stride=2),
            make_conv_block(channel_count // 4, channel_count, kernel_size=4, stride=2),
        )
        self.fine = ResidualBlock(channel_count)
        self.summary = nn.Sequential(nn.Linear(feature_maps[-1].shape[1], SUMMARY_CHANNELS), nn.ReLU())
        # A head's weights are `shared` plus its protocol's offset in `own`, so heads differ only where their labels do.
        self.shared = nn.Parameter(0.02 * torch.randn(point_count + 1, channel_count))
        self.own = nn.Parameter(torch.zeros(protocol_count, point_count + 1, channel_count))
        head_indices = np.where(is_labeled, np.arange(protocol_count)[:, None], is_labeled.argmax(0))
        self.register_buffer("head_of", torch.eye(protocol_count)[np.pad(head_indices, [(0, 0), (0, 1)])])
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN_RGB).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(IMAGENET_STD_RGB).view(3, 1, 1))

    def extract_features(self, crops: Tensor, protocol_indices: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the heatmap logits [N, L + 1, M, M] and pooled features [N, C] of uint8 `crops` [N, S, S, 3].

        `protocol_indices` [N] selects each crop's head.
        """
        heatmap_side = self._heatmap_side
        feature_maps = self.backbone((crops.permute(0, 3, 1, 2) - self.mean) / self.deviation).feature_maps
        upsampled_maps = (layer(feature_map) for layer, feature_map in zip(self.spread, feature_maps, strict=True))
        coarse_features = self.coarse(
            sum(
                functional.interpolate(feature_map, heatmap_side // 2, mode="bilinear")
                for feature_map in upsampled_maps
            )
        )
        detail_features = self.detail(normalize_pixels(crops, torch.float32))
        fine_features = self.fine(
            functional.interpolate(coarse_features, heatmap_side, mode="bilinear") + detail_features
        )
        head_weights = self.shared + torch.einsum("nlw,wlc->nlc", self.head_of[protocol_indices], self.own)
        return (head_weights @ fine_features.flatten(2)).unflatten(2, fine_features.shape[2:]), self.summary(
            feature_maps[-1].mean((2, 3))
        )
