"""The CUDA sources compile to machine code with NVRTC, which is the compiler that CuPy uses and needs no GPU."""

import ctypes
from importlib.metadata import files

import pytest

from facetrail_kernels.device import read_cuda_source
from facetrail_kernels.downsample import OPERATION as DOWNSAMPLE_OPERATION

KERNEL_NAMES_BY_OPERATION = {
    "crop": ["crop_frames"],
    DOWNSAMPLE_OPERATION: ["downsample_luma"],
    "peaks": ["find_peaks"],
    "pose": ["fit_pose_ransac", "fit_pose"],
    "trees": ["apply_stage"],
}


@pytest.fixture(scope="module")
def nvrtc():
    """Return the NVRTC shared library."""
    paths = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc")}
    # NVRTC opens its built-ins library by file name, which succeeds only if that is already loaded.
    ctypes.CDLL(next(path for library_name, path in paths.items() if library_name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths["libnvrtc.so.13"])


def compile_source(nvrtc, source, architecture):
    """Compile the CUDA `source` for sm_`architecture`, and return the compiler's log and the CUBIN's bytes."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"op.cu", 0, None, None) == 0
    options = (ctypes.c_char_p * 2)(f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++11")
    nvrtc.nvrtcCompileProgram(program, len(options), options)

    def read_output(output_name):
        """Return the buffer that NVRTC's function nvrtcGet`output_name` fills."""
        byte_count = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{output_name}Size")(program, ctypes.byref(byte_count))
        buffer = ctypes.create_string_buffer(byte_count.value + 1)
        getattr(nvrtc, f"nvrtcGet{output_name}")(program, buffer)
        return buffer

    log = read_output("ProgramLog").value.decode()
    cubin = read_output("CUBIN").raw
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log, cubin


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90])
@pytest.mark.parametrize("operation", KERNEL_NAMES_BY_OPERATION)
def test_a_source_compiles_without_warnings(nvrtc, operation, architecture):
    log, cubin = compile_source(nvrtc, read_cuda_source(operation), architecture)
    assert log == ""
    for kernel_name in KERNEL_NAMES_BY_OPERATION[operation]:
        assert f".text.{kernel_name}\0".encode() in cubin


def test_a_call_of_a_host_function_is_a_compile_error(nvrtc):
    log, _ = compile_source(nvrtc, "__global__ void call_exit() { exit(1); }", 75)
    assert "error" in log
