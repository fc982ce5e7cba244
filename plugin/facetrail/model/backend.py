"""The back end interface, which exposes a model's networks as functions, and its ONNX Runtime implementation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from facetrail.core.memory import is_out_of_memory
from facetrail.core.telemetry import disable_telemetry
from facetrail_kernels.device import Array, Device

# Maps uint8 images [N, H, W, channels] to a network's float32 outputs, on the same device.
type InferenceFunction = Callable[[Array], Sequence[Array]]

# Limits the input pixels of a batch on a CPU, so that a network's layers fit in the cache, and so that the frames of a
# window divide into batches for several threads.
CPU_BATCH_PX = 4 * 128**2
# Limits the input pixels of a batch on a GPU.
GPU_BATCH_PX = 512 * 128**2
ONNX_LOG_FATAL = 4  # at lower severities ONNX Runtime prints each error that it also raises
ONNX_INPUT_NAME = "pictures"  # stored in every model's ONNX files


class Backend(NamedTuple):
    """A model's networks, loaded on one device."""

    device: Device
    detector: InferenceFunction
    landmark_network: InferenceFunction
    tracking_network: InferenceFunction | None = None  # None if the model has no tracking network
    batch_px: int = CPU_BATCH_PX  # limits the input pixels of a batch
    # Returns the context manager that must enclose each round trip to the device, from the launches to the results.
    device_round_trip: Callable[[], AbstractContextManager] = nullcontext
    free_memory: Callable[[], None] = lambda: None  # releases the device memory that the libraries have cached

    def get_batch_size(self, height: int, width: int) -> int:
        """Return the largest power of two of `height` x `width` images that fits in `batch_px`, and at least 1."""
        max_image_count = self.batch_px // (height * width)
        return 1 << max(0, max_image_count.bit_length() - 1)


@contextmanager
def _translate_allocation_errors() -> Iterator[None]:
    """Raise ONNX Runtime's allocation failures as MemoryError, on which the scheduler retries with a smaller batch."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError("ONNX Runtime failed to allocate memory") from error
        raise


def load_onnx_network(path: Path, thread_count: int) -> InferenceFunction:
    """Return a function that runs the ONNX file `path` on the CPU, with `thread_count` threads.

    This also disables telemetry for the process. Loading and running raise MemoryError if an allocation fails.
    """
    disable_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # the caller's own program may have imported it earlier
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning slows the decoder
    session_options.log_severity_level = ONNX_LOG_FATAL
    with _translate_allocation_errors():
        # The fallback would print the error and then try the same provider again.
        session = onnxruntime.InferenceSession(
            path, session_options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    def run_network(images: Array) -> Sequence[Array]:
        """Return the network's float32 outputs for uint8 `images` [N, H, W, channels]."""
        with _translate_allocation_errors():
            return session.run(None, {ONNX_INPUT_NAME: images})

    return run_network
