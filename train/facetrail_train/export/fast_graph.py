"""Replaces the layers of an int8 ONNX graph that are slow in ONNX Runtime. The results are bit-identical.

ONNX Runtime stores these tensors channels-last, so the inserted transpositions cost nothing.
"""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

STEM_ATTRIBUTES = {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1, 1, 1, 1]}
PIXEL_ZERO_POINT = 128  # The offset of the networks' input normalization.
PIXEL_SCALE = 1 / 64  # The scale of the networks' input normalization.
CHANNELS_LAST = [0, 2, 3, 1]
CHANNELS_FIRST = [0, 3, 1, 2]


class _LayerReplacement:
    """Builds the nodes that replace `layer` and the QuantizeLinear node that follows it."""

    def __init__(self, graph: onnx.GraphProto, layer: NodeProto) -> None:
        self._graph = graph
        self._new_nodes: list[NodeProto] = []
        self._producers = {node.output[0]: node for node in graph.node}
        self._initializers = {initializer.name: initializer for initializer in graph.initializer}
        [self.quantize_node] = (node for node in graph.node if layer.output[0] in node.input)

    def get_producer(self, tensor_name: str) -> NodeProto:
        """Return the node of the original graph that outputs `tensor_name`."""
        return self._producers[tensor_name]

    def get_initializer(self, tensor_name: str) -> np.ndarray:
        """Return the value of the original graph's constant `tensor_name`."""
        return numpy_helper.to_array(self._initializers[tensor_name])

    def add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node and return its output's name. An input is a tensor's name, or an array for a new constant."""
        output_name = f"{self.quantize_node.output[0]}/{len(self._new_nodes)}"
        input_names = []
        for input_index, value in enumerate(inputs):
            if isinstance(value, str):
                input_names.append(value)
            else:
                input_names.append(f"{output_name}/{input_index}")
                self._graph.initializer.append(numpy_helper.from_array(value, input_names[-1]))
        self._new_nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def replace_layer(self, output_name: str) -> None:
        """Insert the new nodes into the graph, with the channels-last tensor `output_name` as the layer's output.

        Nodes and initializers that become unused are removed.
        """
        transpose = helper.make_node("Transpose", [output_name], self.quantize_node.output, perm=CHANNELS_FIRST)
        nodes = list(self._graph.node)
        quantize_index = nodes.index(self.quantize_node)
        _set_pruned_nodes(
            self._graph, [*nodes[:quantize_index], *self._new_nodes, transpose, *nodes[quantize_index + 1 :]]
        )


def optimize_graph(graph: onnx.GraphProto) -> None:
    """Replace the stem (the first convolution) and the Resize nodes of `graph` in place.

    `graph` is unchanged unless its stem has `STEM_ATTRIBUTES`, which that of the paper's network does not.
    """
    stem = next(node for node in graph.node if node.op_type == "Conv")
    if all(list(helper.get_node_attr_value(stem, name)) == value for name, value in STEM_ATTRIBUTES.items()):
        _widen_stem(graph, stem)
        for resize in [node for node in graph.node if node.op_type == "Resize"]:
            _replace_resize_with_concat(graph, resize)


def _widen_stem(graph: onnx.GraphProto, stem: NodeProto) -> None:
    """Replace `stem` with a convolution that reads four adjacent pixels as one, and outputs two pixels at once.

    ONNX Runtime's fast convolution requires a multiple of four input channels.
    """
    replacement = _LayerReplacement(graph, stem)
    add_node = replacement.add_node
    # Each is a list of the quantized values, their scales and their zero points.
    weights, biases = (
        [replacement.get_initializer(name) for name in replacement.get_producer(input_name).input]
        for input_name in stem.input[1:]
    )
    output_channels, input_channels = weights[0].shape[:2]
    zero_point = np.array(PIXEL_ZERO_POINT, np.uint8)
    # "pictures" is the graph's input, uint8 [N, H, W, C].
    x = add_node("Pad", "pictures", np.array([0, 1, 1, 0, 0, 1, 3, 0]), zero_point)
    x = add_node("Transpose", add_node("Reshape", x, np.array([0, 0, -1, 4 * input_channels])), perm=CHANNELS_FIRST)
    x = add_node("DequantizeLinear", x, np.array(PIXEL_SCALE, np.float32), zero_point)
    wide_weights = add_node(
        "DequantizeLinear", _pack_stem_weights(weights[0]), *(np.tile(array, 2) for array in weights[1:]), axis=0
    )
    wide_biases = add_node("DequantizeLinear", *(np.tile(array, 2) for array in biases), axis=0)
    x = add_node("Conv", x, wide_weights, wide_biases, kernel_shape=[4, 2], strides=[2, 1])
    x = add_node("Transpose", add_node("QuantizeLinear", x, *replacement.quantize_node.input[1:]), perm=CHANNELS_LAST)
    replacement.replace_layer(add_node("Reshape", x, np.array([0, 0, -1, output_channels])))


def _replace_resize_with_concat(graph: onnx.GraphProto, resize: NodeProto) -> None:
    """Replace the 2x nearest-neighbor upsampling `resize` with concatenations that repeat each pixel and each row."""
    replacement = _LayerReplacement(graph, resize)
    add_node = replacement.add_node
    quantized_input = replacement.get_producer(resize.input[0]).input[0]
    convolution = replacement.get_producer(replacement.get_producer(quantized_input).input[0])
    channel_count = len(replacement.get_initializer(replacement.get_producer(convolution.input[1]).input[0]))
    x = add_node("Transpose", quantized_input, perm=CHANNELS_LAST)
    x = add_node("Concat", x, x, axis=3)
    x = add_node("Concat", x, x, axis=2)
    replacement.replace_layer(add_node("Reshape", x, np.array([0, -1, 0, channel_count])))


def _pack_stem_weights(weights: np.ndarray) -> np.ndarray:
    """Return the stem's `weights` [O, C, 4, 4] as those of the widened stem, [2 O, 4 C, 4, 2].

    Of eight adjacent pixels, the first output reads 0 to 3 and the second 2 to 5.
    """
    output_channels, input_channels = weights.shape[:2]
    packed = np.zeros((2, output_channels, input_channels, 4, 8), weights.dtype)
    packed[0, ..., :4] = weights
    packed[1, ..., 2:6] = weights
    packed = packed.reshape(2 * output_channels, input_channels, 4, 2, 4).transpose(0, 4, 1, 2, 3)
    return packed.reshape(2 * output_channels, 4 * input_channels, 4, 2)


def _set_pruned_nodes(graph: onnx.GraphProto, nodes: list[NodeProto]) -> None:
    """Set the graph's nodes to those of `nodes` that its outputs depend on, and remove unused initializers."""
    used_names = {output.name for output in graph.output}
    used_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_names.update(node.input)
            used_nodes.append(node)
    initializers = [initializer for initializer in graph.initializer if initializer.name in used_names]
    for field, values in ((graph.node, used_nodes[::-1]), (graph.initializer, initializers), (graph.value_info, [])):
        del field[:]
        field.extend(values)
