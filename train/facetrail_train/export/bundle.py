"""Writes the networks and the description of a model bundle."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from safetensors.torch import save_file
from torch import nn

from facetrail.core.schemes import Scheme
from facetrail.model.bundle import (
    DESCRIPTION_FILENAME,
    FORMAT_VERSION,
    CropConfig,
    compute_file_hash,
    list_weight_files,
)
from facetrail.model.thresholds import Thresholds
from facetrail_train.export.fast_graph import optimize_graph

CALIBRATION_BATCH_SIZE = 8
# The nodes with these prefixes are quantized, up to the first node of an output head.
BODY_NODE_PREFIXES = ("/stem", "/encoder", "/narrow", "/decoder", "/fine", "/context", "/merge", "/Resize", "/Add")
HEAD_NODE_PREFIXES = ("/maps", "/guess")


class _CalibrationReader(CalibrationDataReader):
    """Supplies `images` to ONNX Runtime's quantizer in batches."""

    def __init__(self, images: np.ndarray) -> None:
        batch_starts = range(0, len(images), CALIBRATION_BATCH_SIZE)
        self._feeds = (
            {"pictures": images[batch_start : batch_start + CALIBRATION_BATCH_SIZE]} for batch_start in batch_starts
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        """Return the graph's input for the next batch, or None after the last."""
        return next(self._feeds, None)


def _quantize_body(onnx_path: Path, calibration_images: np.ndarray) -> None:
    """Rewrite the graph at `onnx_path` with its body in int8, with activation ranges from `calibration_images`."""
    nodes = onnx.load(onnx_path).graph.node
    head_index = next(node_index for node_index, node in enumerate(nodes) if node.name.startswith(HEAD_NODE_PREFIXES))
    logging.disable(logging.WARNING)  # The quantizer advises preprocessing, which a constant-folded graph doesn't need.
    quantize_static(
        onnx_path,
        onnx_path,
        _CalibrationReader(calibration_images),
        nodes_to_quantize=[node.name for node in nodes[:head_index] if node.name.startswith(BODY_NODE_PREFIXES)],
        op_types_to_quantize=["Conv", "Relu", "Add", "Resize"],
        per_channel=True,
        reduce_range=True,  # 7-bit weights can't saturate on processors without VNNI
        activation_type=QuantType.QUInt8,
    )
    logging.disable(logging.NOTSET)
    model = onnx.load(onnx_path)
    optimize_graph(model.graph)
    onnx.save(model, onnx_path)


def export_network(
    network: nn.Module, output_stem: Path, dynamic_axes: list[int], calibration_images: np.ndarray, int8: bool
) -> None:
    """Write `network`, rounded to half precision, to `output_stem` with the suffixes .safetensors and .onnx.

    `dynamic_axes` are the input's axes of variable size. With `int8`, the ONNX graph is quantized with activation
    ranges from the representative uint8 `calibration_images` [N, S, S, C].
    """
    network = copy.deepcopy(network).cpu().eval().half()
    weights = {name: value.contiguous() for name, value in network.state_dict().items()}
    save_file(weights, output_stem.with_suffix(".safetensors"))
    onnx_path = output_stem.with_suffix(".onnx")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            network.float(),
            (torch.from_numpy(calibration_images[:2]),),
            onnx_path,
            dynamo=False,  # the newer exporter writes source paths into the file
            opset_version=18,
            input_names=["pictures"],
            dynamic_axes={"pictures": {axis: f"axis_{axis}" for axis in dynamic_axes}},
        )
    if int8:
        _quantize_body(onnx_path, calibration_images)


def write_model_description(
    model_directory: Path,
    model_name: str,
    network_configs: dict[str, dict[str, Any]],
    crop_config: CropConfig,
    scheme: Scheme,
    thresholds: Thresholds,
) -> None:
    """Write `model.json` to `model_directory`, which marks the model as complete.

    The weight files must already be there, since it stores their hashes. `network_configs` is stored under the key
    "shapes", and `crop_config` under "view".
    """
    description = {
        "format_version": FORMAT_VERSION,
        "name": model_name,
        "shapes": network_configs,
        "view": {"margin": crop_config.margin, "mirrored": crop_config.mirrored},
        "thresholds": {name: float(f"{value:.4g}") for name, value in asdict(thresholds).items()},
        "sha256": {
            filename: compute_file_hash(model_directory / filename) for filename in list_weight_files(network_configs)
        },
        "scheme": asdict(scheme),
    }
    (model_directory / DESCRIPTION_FILENAME).write_text(json.dumps(description, indent=1) + "\n")
