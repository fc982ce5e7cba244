"""The two assumptions of GPU inference, checked on the CPU: fixed batch sizes and half precision."""

import torch
from safetensors.torch import load_file

from facetrail.model.landmark_network import build_landmark_network
from facetrail.model.torch_backend import wrap_with_cuda_graphs
from support.astronaut import PHOTO
from support.default_model import DEFAULT_MODEL


def test_any_batch_size_is_padded_to_one_of_a_few_captured_sizes():
    captured_sizes = []

    def capture_graph(run_forward, input_buffer):
        """Imitate a CUDA graph: return a function that calls `run_forward` on `input_buffer` into one output buffer."""
        captured_sizes.append(len(input_buffer))
        output_buffer = torch.empty_like(input_buffer)
        return lambda: (output_buffer.copy_(run_forward(input_buffer)),)

    run_network = wrap_with_cuda_graphs(lambda images: images + 1, capture_graph)
    batches = [torch.randint(200, (batch_size, 2, 2, 3), dtype=torch.uint8) for batch_size in (3, 4, 1, 5, 8, 3)]
    outputs = [run_network(batch) for batch in batches]  # all first, so that a reused buffer would show
    for batch, (output,) in zip(batches, outputs, strict=True):
        assert torch.equal(output, batch + 1)
    assert captured_sizes == [4, 1, 8]


def test_the_landmark_network_in_half_precision_matches_single_precision():
    network = build_landmark_network(len(DEFAULT_MODEL.scheme), **DEFAULT_MODEL.network_configs["network"]).eval()
    network.load_state_dict(load_file(DEFAULT_MODEL.path / "network.safetensors"))
    crops = torch.from_numpy(PHOTO[None, 61:189, 160:288].copy())
    with torch.no_grad():
        single_precision_outputs = network(crops)
        half_precision_outputs = network.half()(crops)
    torch.testing.assert_close(half_precision_outputs, single_precision_outputs, atol=0.02, rtol=0)
