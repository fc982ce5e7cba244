"""The entry point of the Python API: a model that is loaded once, for any number of videos and frames."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from facetrail.core.devices import choose_devices, configure_context_for_nvdec, get_usable_core_count, parse_gpu_index
from facetrail.core.errors import UsageError
from facetrail.core.filenames import decode_filename
from facetrail.core.options import Options, require_type, validate_bool, validate_number, validate_path
from facetrail.core.types import Frame, Rows
from facetrail.detect.box_validation import validate_boxes
from facetrail.engine.measurement import LoadedModel, Measurement
from facetrail.engine.pipeline import Pipeline
from facetrail.model.bundle import ModelBundle, find_model
from facetrail.video.container import check_frame_size
from facetrail.video.yuv import convert_rgb_to_yuv
from facetrail_kernels.device import Array

DEFAULT_OPTIONS = Options()


class Tracer:
    """A model on one device. Several threads may share it.

    `model` is a bundled model's name or a model directory, and `device` is auto, cpu, cuda or cuda:N. `threads` is the
    number of threads for each video, by default the usable core count. With `nvdec`, the GPU decodes supported codecs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelBundle = "default",
        device: str = "auto",
        *,
        threads: int | None = None,
        nvdec: bool = False,
    ) -> None:
        require_type("model", model, str | os.PathLike | ModelBundle, "a bundled model's name or a directory")
        require_type("device", device, str, "auto, cpu, cuda or cuda:N")
        self.model = model if isinstance(model, ModelBundle) else find_model(os.fspath(model))
        devices, device_warning = choose_devices(device)
        if device_warning:
            warnings.warn(device_warning, stacklevel=2)
        self.device = devices[0]
        self.threads = (
            get_usable_core_count() if threads is None else validate_number("threads", threads, int, minimum=1)
        )
        # The index of the GPU that decodes, or None if the CPU does.
        self.nvdec_gpu_index = parse_gpu_index(self.device) if validate_bool("nvdec", nvdec) else None
        if self.nvdec_gpu_index is not None:
            configure_context_for_nvdec(self.nvdec_gpu_index)
        self.pipeline = Pipeline(self.model, self.device)

    def video(
        self,
        source: str | os.PathLike[str],
        options: Options = DEFAULT_OPTIONS,
        *,
        name: str | None = None,
        boxes: np.ndarray | None = None,
        on_progress: Callable[[int, float], None] = lambda frame_count, fraction: None,
    ) -> Measurement:
        """Return an iterable of the rows of `source`, as Arrow batches. Nothing is read until it is iterated.

        source       the path of a video or an image, or `-` for standard input
        name         the value of the `video` column; by default the file name
        boxes        BOX_DTYPE records [boxes] in any order, which replace the detector
        on_progress  is called, from any thread, with the number of processed frames and the decoded fraction
        """
        require_type("options", options, Options, "a facetrail.Options")
        require_type("name", name, str | None, "text")
        require_type("on_progress", on_progress, Callable, "a function")
        path = validate_path("source", source)
        if boxes is not None:
            boxes = validate_boxes(boxes)
        if name is None:
            name = decode_filename(path.name)
        loaded_model = LoadedModel(self.model, self.device, self.nvdec_gpu_index, self.pipeline, self.threads)
        return Measurement(loaded_model, path, options, name, boxes, on_progress)

    def frames(self, frames: Any, options: Options = DEFAULT_OPTIONS, *, fps: SupportsFloat | None = None) -> Rows:
        """Return the rows of `frames`: uint8 RGB [N, H, W, 3] or [N, 3, H, W], as an array, a tensor or a list of them.

        With `fps`, the frames are a clip whose faces are tracked. Without it, each frame is processed independently,
        and its `time_s` is its index. A tensor may be on any device.
        """
        require_type("options", options, Options, "a facetrail.Options")
        if fps is None:
            if options.smooth:
                raise UsageError("options.smooth requires tracking: give the frame rate as fps")
            options = replace(options, track=False)
            frame_rate_hz = 1.0
        else:
            frame_rate_hz = validate_number("fps", fps, float, minimum=0)
            if frame_rate_hz == 0:
                raise UsageError(f"fps {fps}: give a frame rate above 0")
        selected_frames = _select_frames(_iter_rgb_images(frames, self.device), frame_rate_hz, options)
        row_batches = self.pipeline.iter_rows(
            selected_frames, pixel_aspect=1.0, options=options, thread_count=self.threads
        )
        return Rows.join([Rows.empty(self.model.scheme.landmark_count), *row_batches])


def _select_frames(images: Iterator[Array], frame_rate_hz: float, options: Options) -> Iterator[Frame]:
    """Yield a frame for each of the RGB `images` [H, W, 3] from `options.start_s` to `options.end_s`, as YUV."""
    start_s = options.start_s or 0
    end_s = math.inf if options.end_s is None else options.end_s
    for frame_index, image in enumerate(images):
        time_s = frame_index / frame_rate_hz
        if start_s <= time_s < end_s:
            yield Frame(frame_index, time_s, convert_rgb_to_yuv(image))


def _convert_to_array(frame: Any, device: str) -> Array:
    """Return `frame` as a CuPy array if both it and `device` are on a GPU, and otherwise as a NumPy array."""
    if device != "cpu" and getattr(frame, "is_cuda", False):
        import cupy

        cupy.cuda.Device(parse_gpu_index(device)).use()
        return cupy.from_dlpack(frame.detach().to(device))
    if hasattr(frame, "detach"):
        frame = frame.detach().cpu()
    return np.asarray(frame)


def _iter_rgb_images(frames: Any, device: str) -> Iterator[Array]:
    """Yield each of `frames` as a uint8 array [H, W, 3]. Raise UsageError for another type or a change of shape."""
    first_shape = None
    for frame in frames:
        image = _convert_to_array(frame, device)
        has_three_channels = image.ndim == 3 and 3 in (image.shape[0], image.shape[2])
        if image.dtype != np.uint8 or not has_three_channels or not image.size:
            raise UsageError(
                f"frames: a frame is {image.dtype} {list(image.shape)}; give uint8 [N, H, W, 3] or [N, 3, H, W]"
            )
        if first_shape is None:
            first_shape = image.shape
        if image.shape != first_shape:
            raise UsageError(f"frames: {list(image.shape)} follows {list(first_shape)}; give one size in each call")
        if image.shape[2] != 3:
            image = image.transpose(1, 2, 0)
        check_frame_size(Path("frames"), image.shape[1], image.shape[0])
        yield image
