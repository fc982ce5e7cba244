"""Checks of an installation, each with advice for a failure. A check imports only the library that it tests."""

import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import partial
from importlib import import_module
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from facetrail.core.devices import get_gpu_count, get_gpu_unavailable_reason, get_usable_core_count
from facetrail.core.errors import FacetrailError
from facetrail.core.plurals import format_count
from facetrail.core.schemes import landmark_groups

REQUIRED_DECODERS = "h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg", "prores"
REINSTALL_COMMAND = "pip install --force-reinstall"
CUDA_ADVICE = "for an NVIDIA GPU, install facetrail[cuda12] or [cuda13] to match the driver's CUDA version"
SAMPLE_VIDEO = Path(__file__).with_name("sample.mp4")  # written by demo/make_clip.py
SAMPLE_FRAME_COUNT = 8
SAMPLE_EYE_CENTERS_PX = [[59.5, 69.0], [102.5, 71.5]]  # the right eye, then the left, in every frame
SAMPLE_TOLERANCE_PX = 4  # limits the error of an eye center along each axis


class CheckStatus(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # an optional component is missing or does not work
    FAILED = "FAILED"  # a required component is missing or does not work


class CheckResult(NamedTuple):
    component: str
    status: CheckStatus
    message: str


def _check_pyav() -> str:
    """Load each of REQUIRED_DECODERS, and return a description with the versions of FFmpeg and PyAV."""
    import av

    decoder_names = (av.Codec(name).canonical_name for name in REQUIRED_DECODERS)
    return f"{av.ffmpeg_version_info} in PyAV {av.__version__}; decodes {', '.join(decoder_names)} and more"


def _find_ffmpeg_executable() -> str:
    """Return the path of the ffmpeg program, or raise FacetrailError."""
    path = shutil.which("ffmpeg")
    if path is None:
        raise FacetrailError("not on the PATH")
    return path


def _get_library_version(module_name: str) -> str:
    return str(import_module(module_name).__version__)


def _describe_torch() -> str:
    """Return the version of torch and the CUDA version that it was built for."""
    import torch

    cuda_support = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, {cuda_support}"


def _check_gpus() -> str:
    """Return the names of all GPUs. Raise FacetrailError if there is none, or if the first can't be used."""
    device_count = get_gpu_count()
    if device_count == 0:
        raise FacetrailError("no NVIDIA driver reports a GPU")
    unavailable_reason = get_gpu_unavailable_reason(0)
    if unavailable_reason:
        raise FacetrailError(unavailable_reason)
    import torch

    return ", ".join(map(torch.cuda.get_device_name, range(device_count)))


def _check_nvdec() -> str:
    """Encode one H.264 frame in memory, decode it on the GPU, and return a description with its pixel format."""
    import av
    from av.codec.hwaccel import HWAccel

    buffer = BytesIO()
    with av.open(buffer, "w", "matroska") as output:
        stream = output.add_stream("libx264", 25, width=256, height=256)
        output.mux(stream.encode(av.VideoFrame(256, 256)) + stream.encode())
    with av.open(BytesIO(buffer.getvalue()), "r", hwaccel=HWAccel("cuda", allow_software_fallback=False)) as video:
        return f"decoded H.264 to {next(video.decode()).format.name}"


def _check_models() -> str:
    """Open every bundled model, and return their names and hashes. If there is none, opening "default" fails."""
    from facetrail.model.bundle import find_model, list_bundled_models

    return ", ".join(f"{model.name} ({model.hash})" for model in map(find_model, list_bundled_models() or ["default"]))


def _check_sample_run(device: str) -> str:
    """Run `facetrail run` on SAMPLE_VIDEO and `device` in a subprocess, and return a description of the success.

    Raises FacetrailError if the command fails, or if the eyes are not at their known positions in every frame.
    """
    import numpy as np

    from facetrail.tables.readers import read_rows

    with TemporaryDirectory() as directory:
        output_path = Path(directory, "sample.parquet")
        arguments = ["run", str(SAMPLE_VIDEO), "-o", str(output_path), "--device", device, "--quiet"]
        command = [sys.executable, "-m", "facetrail", *arguments]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=directory)
        if process.returncode != 0:
            last_error_line = process.stderr.strip().rpartition("\n")[2]
            raise FacetrailError(last_error_line or f"the command exited with status {process.returncode}")
        rows = read_rows(output_path)
    groups = landmark_groups()
    eye_centers_px = np.stack([rows.points_px[:, groups[eye]].mean(1) for eye in ("right_eye", "left_eye")], 1)
    is_within_tolerance = np.abs(eye_centers_px - SAMPLE_EYE_CENTERS_PX) < SAMPLE_TOLERANCE_PX
    if len(eye_centers_px) != SAMPLE_FRAME_COUNT or not is_within_tolerance.all():
        raise FacetrailError("the landmarks of the sample clip are not at the expected positions")
    return f"found the eyes in all {SAMPLE_FRAME_COUNT} frames of an H.264 clip"


def _run_check(component: str, check: Callable[[], str], advice: str, *, is_required: bool) -> CheckResult:
    """Call `check`, and return a result with its text or, if it raises, with the error's first line and `advice`."""
    try:
        return CheckResult(component, CheckStatus.OK, check())
    except Exception as error:  # a broken installation can raise anything
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        return CheckResult(component, CheckStatus.FAILED if is_required else CheckStatus.ABSENT, f"{cause}; {advice}")


def run_checks() -> Iterator[CheckResult]:
    """Run all checks, and yield each result when its check finishes."""
    core_count_text = format_count(get_usable_core_count(), "core")
    system_description = (
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {core_count_text}"
    )
    yield CheckResult("facetrail", CheckStatus.OK, f"{version('facetrail')} on {system_description}")
    has_gpu = get_gpu_count() > 0
    yield _run_check("FFmpeg", _check_pyav, f"{REINSTALL_COMMAND} av", is_required=True)
    advice = "only the recipes need it: install your system's ffmpeg package"
    yield _run_check("ffmpeg program", _find_ffmpeg_executable, advice, is_required=False)
    for module_name in ("onnxruntime", "numba", "pyarrow"):
        yield _run_check(
            module_name,
            partial(_get_library_version, module_name),
            f"{REINSTALL_COMMAND} {module_name}",
            is_required=True,
        )
    advice = f"{CUDA_ADVICE}; for `train` and `eval`, install facetrail[train]"
    yield _run_check("torch", _describe_torch, advice, is_required=has_gpu)
    yield _run_check("CuPy", partial(_get_library_version, "cupy"), CUDA_ADVICE, is_required=has_gpu)
    gpu_result = _run_check("GPU", _check_gpus, "runs use the CPU", is_required=has_gpu)
    yield gpu_result
    advice = "only --ray needs it: install facetrail[ray]"
    yield _run_check("Ray", partial(_get_library_version, "ray"), advice, is_required=False)
    yield _run_check("models", _check_models, "reinstall facetrail", is_required=True)
    advice = "fix the failures above, or report a bug"
    yield _run_check("run on cpu", partial(_check_sample_run, "cpu"), advice, is_required=True)
    if gpu_result.status != CheckStatus.OK:
        return
    advice = "only --nvdec needs it. In a container, add the driver's `video` capability"
    yield _run_check("NVDEC", _check_nvdec, advice, is_required=False)
    advice = "use --device cpu, and report a bug"
    for gpu_index in range(get_gpu_count()):
        device = f"cuda:{gpu_index}"
        yield _run_check(f"run on {device}", partial(_check_sample_run, device), advice, is_required=True)
