"""The emulated GPU runs a correct kernel, and detects memory errors and invalid arguments."""

import numpy as np
import pytest

from support.host_device import HostDevice, KernelError

SOURCE = """
extern "C" __global__ void reverse_blocks(const float* values, int read_offset, float* reversed) {
  __shared__ float buffer[8];
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  buffer[threadIdx.x] = values[index + read_offset];
  __syncthreads();
  reversed[index] = buffer[blockDim.x - 1 - threadIdx.x];
}
"""
VALUES = np.arange(16, dtype=np.float32)


@pytest.fixture(scope="module")
def reverse_blocks(tmp_path_factory):
    """Return a function that launches the kernel in SOURCE, and returns its output array."""
    device = HostDevice(tmp_path_factory.mktemp("example"), lambda _: SOURCE)

    def run_kernel(block_count, threads_per_block, *arguments):
        output = device.xp.empty_like(VALUES)
        device.launch_kernel("example", "reverse_blocks", (block_count,), threads_per_block, *arguments, output)
        return output

    return run_kernel


def test_the_threads_of_a_block_share_memory_and_synchronize(reverse_blocks):
    np.testing.assert_array_equal(reverse_blocks(2, 8, VALUES, np.int32(0)), VALUES.reshape(2, 8)[:, ::-1].ravel())


def test_unwritten_outputs_are_nan(reverse_blocks):
    assert np.isnan(reverse_blocks(1, 8, VALUES, np.int32(0))[8:]).all()


@pytest.mark.parametrize(
    ("launch_arguments", "expected_message"),
    [
        pytest.param((2, 8, VALUES, np.int32(1)), "heap-buffer-overflow", id="read past the end"),
        pytest.param((2, 8, VALUES, np.int32(-1)), "heap-buffer-overflow", id="read before the start"),
        pytest.param((3, 8, np.tile(VALUES, 2), np.int32(0)), "WRITE of size 4", id="write past the end"),
        pytest.param((1, 9, VALUES, np.int32(0)), "out of bounds|global-buffer-overflow", id="shared memory"),
        pytest.param((2, 8, VALUES, np.int64(0)), "type differs", id="wrong scalar type"),
        pytest.param((2, 8, VALUES.astype(np.int32), np.int32(0)), "type differs", id="wrong array dtype"),
        pytest.param((2, 8, VALUES), "count of arguments", id="missing argument"),
        pytest.param((2, 8, VALUES[::-1], np.int32(0)), "strides", id="strided array"),
    ],
)
def test_an_invalid_launch_raises_an_error(reverse_blocks, launch_arguments, expected_message):
    with pytest.raises(KernelError, match=expected_message):
        reverse_blocks(*launch_arguments)
