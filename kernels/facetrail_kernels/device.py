"""The devices that kernels run on: array transfers, synchronization and kernel launches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from facetrail_kernels.cache_directory import configure_cupy_cache
from facetrail_kernels.compilation import jit_cached

Array = Any  # a C-contiguous array on a device: NumPy's on the CPU, and CuPy's on a GPU


@jit_cached
def _get_host_addresses(y_plane: np.ndarray, u_plane: np.ndarray, v_plane: np.ndarray) -> tuple[int, int, int]:
    """Return the data addresses of three arrays. NumPy's own accessors take several times as long."""
    return y_plane.ctypes.data, u_plane.ctypes.data, v_plane.ctypes.data


def _get_cuda_addresses(*planes: Array) -> tuple[int, ...]:
    """Return the device addresses of CuPy arrays."""
    return tuple(plane.data.ptr for plane in planes)


def read_cuda_source(operation: str) -> str:
    """Return the CUDA source of the subpackage named `operation`, preceded by the shared header."""
    package_directory = files("facetrail_kernels")
    header = package_directory.joinpath("frames.cuh").read_text()
    return header + package_directory.joinpath(operation, "op.cu").read_text()


def count_blocks(thread_count: int, threads_per_block: int) -> int:
    """Return the smallest number of CUDA blocks that have `thread_count` threads in total."""
    return (thread_count + threads_per_block - 1) // threads_per_block


class Device:
    """The CPU, and the base class of other devices. Its arrays are NumPy's, and operations run their Numba kernels."""

    is_cuda = False
    xp: Any = np  # the array module: NumPy or CuPy
    # Returns the addresses of a frame's Y, U and V planes.
    get_plane_addresses: Callable[..., tuple[int, ...]] = staticmethod(_get_host_addresses)
    # Returns a context manager that encloses a named processing step. The benchmark replaces it with a timer.
    profile_step: Callable[[str], AbstractContextManager] = nullcontext

    def to_device(self, array: Any, dtype: Any = None) -> Array:
        """Return `array` as a C-contiguous array of `dtype` on this device, copying it only if necessary."""
        return self.xp.ascontiguousarray(self.xp.asarray(array, dtype))

    def to_host(self, array: Array) -> np.ndarray:
        """Return an array of this device as a NumPy array, waiting for the kernels that write it."""
        return np.asarray(array)

    def upload_bytes(self, byte_count: int, fill_buffer: Callable[[np.ndarray], None]) -> Array:
        """Return uint8 [byte_count] on this device, with the bytes that `fill_buffer` writes into a host array.

        Any thread may call this.
        """
        array = np.empty(byte_count, np.uint8)
        fill_buffer(array)
        return array

    def synchronize(self) -> None:
        """Wait until all launched kernels have completed. On the CPU they run synchronously."""

    def launch_kernel(
        self, operation: str, kernel_name: str, grid: tuple[int, ...], threads_per_block: int, *arguments: Any
    ) -> None:
        """Launch `kernel_name` of the CUDA source of `operation` on `grid` blocks.

        Only CudaDevice implements this. The CPU raises NotImplementedError.
        """
        raise NotImplementedError(f"the CPU cannot launch the CUDA kernel {kernel_name}")


class CudaDevice(Device):
    """One GPU, used through CuPy. Kernels are launched on the current stream."""

    is_cuda = True
    get_plane_addresses = staticmethod(_get_cuda_addresses)

    def __init__(self, device_index: int = 0) -> None:
        """Import CuPy, and make the GPU `device_index` the calling thread's current device."""
        configure_cupy_cache()
        import cupy

        self.xp = cupy
        self._gpu = cupy.cuda.Device(device_index)
        self._gpu.use()
        self._upload_stream = cupy.cuda.Stream(non_blocking=True)
        self._load_module = cache(lambda operation: cupy.RawModule(code=read_cuda_source(operation)))

    def to_device(self, array: Any, dtype: Any = None) -> Array:
        """Make this GPU the calling thread's current one, and return `array` as a C-contiguous array on it."""
        self._gpu.use()  # each thread has its own current GPU, and every operation starts with a transfer
        return super().to_device(array, dtype)

    def to_host(self, array: Array) -> np.ndarray:
        """Copy a CuPy array to the host, waiting for the kernels that write it."""
        return self.xp.asnumpy(array)

    def upload_bytes(self, byte_count: int, fill_buffer: Callable[[np.ndarray], None]) -> Array:
        """Return uint8 [byte_count] on the GPU, with the bytes that `fill_buffer` writes into a host array.

        The copy uses pinned memory and a separate stream, so that it overlaps with another thread's kernels.
        """
        import cupyx

        self._gpu.use()
        pinned_buffer = cupyx.empty_pinned(byte_count, np.uint8)
        fill_buffer(pinned_buffer)
        with self._upload_stream:
            array = self.xp.empty(byte_count, np.uint8)
            array.set(pinned_buffer, self._upload_stream)
        self._upload_stream.synchronize()
        return array

    def synchronize(self) -> None:
        """Wait until the kernels on all streams of this GPU have completed."""
        self._gpu.synchronize()

    def launch_kernel(
        self, operation: str, kernel_name: str, grid: tuple[int, ...], threads_per_block: int, *arguments: Any
    ) -> None:
        """Launch `kernel_name` asynchronously, compiling `operation` on first use. Skip an empty `grid`."""
        if all(grid):
            kernel = self._load_module(operation).get_function(kernel_name)
            kernel(grid, (threads_per_block,), arguments)


CPU = Device()
