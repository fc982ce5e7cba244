"""The torch back end. On a GPU the networks run in half precision, and those with a fixed crop size as CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from facetrail.model.backend import GPU_BATCH_PX, Backend, InferenceFunction
from facetrail.model.bundle import ModelBundle
from facetrail.model.detector_network import DetectorNetwork
from facetrail.model.landmark_network import TrackingNetwork, build_landmark_network
from facetrail_kernels.device import Array, Device

# The forward passes before a graph is captured. cuDNN selects its algorithms in these, which it can't during a capture.
WARM_UP_RUN_COUNT = 2

# Starting a capture synchronizes the entire GPU, which would invalidate another thread's capture.
_CAPTURE_LOCK = Lock()

type ForwardFunction = Callable[[Tensor], tuple[Tensor, ...]]
type ReplayFunction = Callable[[], tuple[Tensor, ...]]


def _round_up_to_power_of_two(batch_size: int) -> int:
    """Return the smallest power of two that is at least `batch_size`, which must be positive."""
    return 1 << (batch_size - 1).bit_length()


def _make_forward_function(module: nn.Module) -> ForwardFunction:
    """Return a function that moves images to the device of `module`, and returns the module's outputs as a tuple."""

    def run_module(images: Tensor) -> tuple[Tensor, ...]:
        outputs = module(images.to(next(module.parameters()).device))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return run_module


def _capture_graph(forward: ForwardFunction, input_buffer: Tensor) -> ReplayFunction:
    """Capture `forward(input_buffer)` as a CUDA graph, and return a function that replays it.

    Each replay reads the current contents of `input_buffer`, and overwrites and returns the same output tensors.
    """
    capture_stream = torch.cuda.Stream()
    capture_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(capture_stream):
        for _ in range(WARM_UP_RUN_COUNT):
            forward(input_buffer)
    torch.cuda.current_stream().wait_stream(capture_stream)
    graph = torch.cuda.CUDAGraph()
    # Without `stream`, torch captures on one shared stream, which belongs to the first GPU that captured a graph.
    # The thread-local mode lets other threads use the GPU meanwhile.
    with _CAPTURE_LOCK, torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"):
        outputs = forward(input_buffer)

    def replay_graph() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    return replay_graph


def wrap_with_cuda_graphs(
    forward: ForwardFunction, capture_graph: Callable[[ForwardFunction, Tensor], ReplayFunction] = _capture_graph
) -> ForwardFunction:
    """Return a function that runs `forward` on uint8 images by replaying CUDA graphs, and copies the outputs.

    A graph has a fixed shape, so a batch is padded to a power of two, and `capture_graph` is called once per shape.
    """

    @cache
    def get_graph(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ReplayFunction]:
        """Return the input buffer and replay function of the graph for `shape`, capturing it on first use."""
        input_buffer = torch.zeros(shape, dtype=torch.uint8, device=device)
        return input_buffer, capture_graph(forward, input_buffer)

    def run_graph(images: Tensor) -> tuple[Tensor, ...]:
        """Copy `images` [N, H, W, C] to the graph's input buffer, replay it, and return copies of the N outputs."""
        image_count = len(images)
        padded_shape = (_round_up_to_power_of_two(image_count), *images.shape[1:])
        input_buffer, replay_graph = get_graph(padded_shape, images.device)
        input_buffer[:image_count] = images
        return tuple(output[:image_count].clone() for output in replay_graph())

    return run_graph


def _wrap_with_padding(forward: ForwardFunction) -> ForwardFunction:
    """Return `forward` with each batch padded to a power of two, because cuDNN builds a plan per batch size."""

    def run_padded(images: Tensor) -> tuple[Tensor, ...]:
        """Run `forward` on `images` [N, H, W, C] padded with zeros, and return the first N rows of each output."""
        image_count = len(images)
        padding = images.new_zeros(_round_up_to_power_of_two(image_count) - image_count, *images.shape[1:])
        return tuple(output[:image_count] for output in forward(torch.cat([images, padding])))

    return run_padded


def _wrap_with_dlpack(forward: ForwardFunction, device: Device) -> InferenceFunction:
    """Return `forward` as a function of the arrays of `device`, which raises MemoryError if the GPU is out of memory.

    Arrays pass to torch and back through DLPack, without a copy if the module is on the same device.
    """

    def run_network(images: Array) -> list[Array]:
        """Return the outputs of `forward` for uint8 `images` [N, H, W, C], computed without gradients."""
        inputs = torch.from_dlpack(images)
        try:
            with torch.no_grad():
                return [device.xp.from_dlpack(output.contiguous().to(inputs.device)) for output in forward(inputs)]
        except torch.OutOfMemoryError as error:
            # CuPy's OutOfMemoryError is a MemoryError too, so callers handle one type.
            raise MemoryError("torch failed to allocate GPU memory") from error

    return run_network


def wrap_torch_module(module: nn.Module, device: Device) -> InferenceFunction:
    """Return a function that runs `module`, without gradients, on arrays of `device`."""
    return _wrap_with_dlpack(_make_forward_function(module), device)


def load_torch_backend(model: ModelBundle, device: Device, torch_device: str) -> Backend:
    """Return the networks of `model` in torch on `torch_device`, "cpu" or "cuda:N", for the arrays of `device`.

    A GPU `torch_device` becomes the calling thread's current device in torch.
    """
    is_on_gpu = torch_device != "cpu"
    if is_on_gpu:
        torch.cuda.set_device(torch_device)

    def load_network(
        network_name: str, module: nn.Module, wrap_for_gpu: Callable[..., ForwardFunction]
    ) -> InferenceFunction:
        """Load the weights of `network_name` into `module`, move it to `torch_device`, and return its function.

        On a GPU, `module` is converted to half precision, and `wrap_for_gpu` wraps its forward function.
        """
        module.load_state_dict(load_file(model.path / f"{network_name}.safetensors"))
        module.eval().to(torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not is_on_gpu:
            return wrap_torch_module(module, device)
        return _wrap_with_dlpack(wrap_for_gpu(_make_forward_function(module.half())), device)

    # The detector's images have any size, so it does not run as a graph.
    run_detector = load_network("detector", DetectorNetwork(**model.network_configs["detector"]), _wrap_with_padding)
    landmark_module = build_landmark_network(len(model.scheme), **model.network_configs["network"])
    run_landmark_network = load_network("network", landmark_module, wrap_with_cuda_graphs)
    run_tracking_network = None  # its key in stored models is "follower"
    if model.network_configs.get("follower"):
        tracking_module = TrackingNetwork(len(model.scheme), **model.network_configs["follower"])
        run_tracking_network = load_network("follower", tracking_module, wrap_with_cuda_graphs)
    backend = Backend(device, run_detector, run_landmark_network, run_tracking_network, batch_px=GPU_BATCH_PX)
    return _add_cuda_stream(backend, torch_device) if is_on_gpu else backend


def _add_cuda_stream(backend: Backend, torch_device: str) -> Backend:
    """Return `backend` with round trips that run on a dedicated CUDA stream, and with a function that frees memory.

    FFmpeg copies NVDEC's frames on the default stream, where it would otherwise wait for this back end's kernels.
    """
    cupy = backend.device.xp
    stream = torch.cuda.Stream(torch_device)
    round_trip_lock = Lock()  # a graph has a single input buffer, so only one thread may use the back end at a time

    @contextmanager
    def enter_round_trip() -> Iterator[None]:
        """Acquire the lock, wait for the default stream, and make `stream` current in both torch and CuPy."""
        with round_trip_lock, torch.cuda.device(torch_device):
            cupy.cuda.Stream.null.synchronize()
            with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
                yield

    def free_memory() -> None:
        """Release the unused blocks in the memory pools of torch and CuPy."""
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()

    return backend._replace(device_round_trip=enter_round_trip, free_memory=free_memory)
