"""An emulated GPU: it runs the CUDA sources on the CPU under AddressSanitizer, with the real grids and arguments."""

import ctypes
import io
import os
import subprocess
from pathlib import Path

import numpy as np

from facetrail_kernels.device import Device, read_cuda_source
from facetrail_kernels.frames import COLUMNS_PER_PLANE, DESCRIPTOR_COLUMN_COUNT, HEIGHT_COLUMN, WIDTH_COLUMN

SUPPORT_DIRECTORY = Path(__file__).parent
COMPILER_FLAGS = ["-std=c++17", "-O1", "-g", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The kernels whose first argument is an array of frame descriptors.
FRAME_KERNELS = "crop_frames", "downsample_luma"
# Limits a compilation or launch. A kernel deadlocks if some of its threads skip a barrier.
PROCESS_TIMEOUT_S = 120


class KernelError(RuntimeError):
    """A kernel failed to compile, was launched with invalid arguments, or was stopped by a sanitizer."""


class PoisonedNumPy:
    """NumPy, except that `empty` arrays have every bit set (NaN in floats), which exposes unwritten outputs."""

    def __getattr__(self, attribute_name):
        return getattr(np, attribute_name)

    def empty(self, shape, dtype=float):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 255
        return array

    def empty_like(self, array):
        return self.empty(array.shape, array.dtype)


class HostDevice(Device):
    """A device that compiles each CUDA kernel with g++ in `build_directory`, and runs each launch as a process.

    `read_source` maps the name of an operation to its CUDA source.
    """

    is_cuda = True
    xp = PoisonedNumPy()

    def __init__(self, build_directory, read_source=read_cuda_source):
        self._build_directory = Path(build_directory)
        self._read_source = read_source
        self._executables = {}

    def launch_kernel(self, operation, kernel_name, grid, threads_per_block, *arguments):
        """Run a kernel to completion, and copy its outputs into `arguments`. host_launch.cpp describes the protocol."""
        if not all(grid):
            return
        grid_x, grid_y = (*grid, 1)[:2]
        request = np.array([grid_x, grid_y, threads_per_block, len(arguments)], np.int64).tobytes()
        request += b"".join(map(_encode_argument, arguments))
        planes = list(_encode_planes(arguments[0])) if kernel_name in FRAME_KERNELS else []
        request += np.int64(len(planes)).tobytes() + b"".join(planes)
        response = io.BytesIO(_run_process([self._build_executable(operation, kernel_name)], request))
        for argument in arguments:
            is_output = response.read(1) == b"\1"
            if is_output:
                argument[...] = np.frombuffer(response.read(argument.nbytes), argument.dtype).reshape(argument.shape)

    def _build_executable(self, operation, kernel_name):
        """Return the path of the executable that launches one kernel, compiling it on first use."""
        if (operation, kernel_name) not in self._executables:
            source_path = self._build_directory / f"{operation}.cu"
            executable = self._build_directory / f"{operation}_{kernel_name}"
            self._build_directory.mkdir(parents=True, exist_ok=True)
            source_path.write_text(self._read_source(operation))
            includes = ["-include", SUPPORT_DIRECTORY / "host_cuda.h", "-include", source_path]
            main_path = SUPPORT_DIRECTORY / "host_launch.cpp"
            _run_process(["g++", *COMPILER_FLAGS, *includes, f"-DKERNEL=::{kernel_name}", main_path, "-o", executable])
            self._executables[operation, kernel_name] = executable
        return self._executables[operation, kernel_name]


def _encode_argument(argument):
    """Return the header and bytes of a NumPy array or scalar. Raise KernelError if it is not C-contiguous."""
    if not argument.flags.c_contiguous:
        raise KernelError(f"a kernel receives only a pointer, but an array has the strides {argument.strides}")
    header = [isinstance(argument, np.ndarray), ord(argument.dtype.kind), argument.itemsize, argument.nbytes]
    return np.array(header, np.int64).tobytes() + argument.tobytes()


def _encode_planes(descriptors):
    """Yield a header and the memory of each plane of the frame `descriptors`, from its lowest to its highest pixel."""
    for frame_index, descriptor in enumerate(descriptors.tolist()):
        for channel in range(3):
            first_column = COLUMNS_PER_PLANE * channel
            address, row_stride, pixel_stride = descriptor[first_column : first_column + COLUMNS_PER_PLANE]
            height, width = descriptor[HEIGHT_COLUMN], descriptor[WIDTH_COLUMN]
            if channel > 0:
                height, width = (height + 1) // 2, (width + 1) // 2
            extents = row_stride * (height - 1), pixel_stride * (width - 1)
            origin_offset = -sum(min(0, extent) for extent in extents)  # above 0 if a stride is negative
            byte_count = sum(map(abs, extents)) + 1
            address_index = frame_index * DESCRIPTOR_COLUMN_COUNT + first_column
            header = np.array([address_index, origin_offset, byte_count], np.int64)
            yield header.tobytes() + ctypes.string_at(address - origin_offset, byte_count)


def _run_process(command, stdin_bytes=b""):
    """Run `command` and return its standard output. Raise KernelError with its standard error if it fails."""
    # The leak check needs ptrace, which containers often deny, and kernels allocate nothing.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    process = subprocess.run(
        command, input=stdin_bytes, capture_output=True, env=environment, timeout=PROCESS_TIMEOUT_S
    )
    if process.returncode:
        raise KernelError(process.stderr.decode())
    return process.stdout
