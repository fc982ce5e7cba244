"""Selection of the compute device: the CPU, or one or more NVIDIA GPUs."""

import ctypes
import re
import sys

import loky

from facetrail.core.errors import UsageError
from facetrail.core.plurals import format_count
from facetrail_kernels.cache_directory import configure_cupy_cache

CUDA_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
CUDA_SUCCESS = 0
CU_CTX_SCHED_BLOCKING_SYNC = 4
# The time to import torch and CuPy and to run the first batch of each size. `auto` runs shorter jobs on the CPU.
GPU_STARTUP_TIME_S = 10
# The input that one core processes per second, for H.264 at typical bit rates from 360p to 1080p.
CORE_THROUGHPUT_BYTES_PER_S = 1e6


def get_usable_core_count() -> int:
    """Return the number of CPU cores within the process's affinity mask and its container's CPU limit."""
    return loky.cpu_count()


def parse_gpu_index(device_name: str) -> int | None:
    """Return N if `device_name` is "cuda:N", and None if it is "cpu"."""
    return None if device_name == "cpu" else int(device_name.removeprefix("cuda:"))


def get_gpu_count() -> int:
    """Return the number of NVIDIA GPUs, or 0 without a working driver.

    This queries the driver directly, since importing torch would add seconds to every CPU run.
    """
    try:
        driver = ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError:
        return 0
    device_count = ctypes.c_int(0)
    if driver.cuInit(0) != CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(device_count)) != CUDA_SUCCESS:
        return 0
    return device_count.value


def get_gpu_memory_bytes(device_index: int) -> int:
    """Return the total memory of the GPU `device_index`. The driver must be initialized, as by `get_gpu_count`."""
    total_bytes = ctypes.c_size_t(0)
    ctypes.CDLL(CUDA_DRIVER_LIBRARY).cuDeviceTotalMem_v2(ctypes.byref(total_bytes), device_index)
    return total_bytes.value


def configure_context_for_nvdec(device_index: int) -> None:
    """Set the blocking-sync flag on the primary CUDA context of the GPU `device_index`.

    FFmpeg decodes into the primary context only if it has this flag. Call this before torch or CuPy initialize it.
    """
    ctypes.CDLL(CUDA_DRIVER_LIBRARY).cuDevicePrimaryCtxSetFlags_v2(device_index, CU_CTX_SCHED_BLOCKING_SYNC)


def select_device_for_workload(requested_device: str, input_bytes: int, cost_factor: float = 1) -> str:
    """Return "cpu" if `requested_device` is "auto" and the estimated CPU time is below GPU_STARTUP_TIME_S.

    Otherwise return `requested_device`. `cost_factor` is the cost per input byte, relative to the default options.
    """
    estimated_cpu_time_s = cost_factor * input_bytes / (CORE_THROUGHPUT_BYTES_PER_S * get_usable_core_count())
    if requested_device == "auto" and estimated_cpu_time_s < GPU_STARTUP_TIME_S:
        return "cpu"
    return requested_device


def get_gpu_unavailable_reason(device_index: int) -> str | None:
    """Return the reason why CuPy or torch can't use the GPU `device_index`, or None if both can.

    This imports both libraries, and may set the environment variable CUPY_CACHE_DIR.
    """
    configure_cupy_cache()
    try:
        import cupy
        import torch

        cupy.cuda.runtime.getDeviceProperties(device_index)
    except (ImportError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        return f"CuPy or torch does not work ({cause}); install facetrail[cuda12] or [cuda13]"
    return None if torch.cuda.is_available() else "the installed torch can't use CUDA"


def choose_devices(requested_device: str) -> tuple[list[str], str | None]:
    """Resolve "auto", "cpu", "cuda" or "cuda:N", and return the devices to use and a warning or None.

    The devices are ["cpu"], or a "cuda:N" for each GPU. The warning states why "auto" skipped an installed GPU.
    Raises UsageError if `requested_device` is invalid, or explicitly requests a GPU that can't be used.
    """
    requested_device = str(requested_device)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", requested_device):
        raise UsageError(f"--device {requested_device}: use auto, cpu, cuda or cuda:N")
    if requested_device == "cpu":
        return ["cpu"], None
    device_count = get_gpu_count()
    if ":" in requested_device:
        device_indices = [int(requested_device.removeprefix("cuda:"))]
    else:
        device_indices = list(range(max(1, device_count)))
    if device_indices[0] < device_count:
        unavailable_reason = get_gpu_unavailable_reason(device_indices[0])
    else:
        unavailable_reason = f"the NVIDIA driver reports {format_count(device_count, 'GPU')}"
    if unavailable_reason is None:
        return [f"cuda:{index}" for index in device_indices], None
    if requested_device != "auto":
        raise UsageError(f"--device {requested_device}: {unavailable_reason}")
    warning = f"Not using the GPU: {unavailable_reason}" if device_count else None
    return ["cpu"], warning
