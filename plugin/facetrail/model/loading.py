"""Loads a model's networks on a device: in ONNX Runtime on a CPU, and in torch on a GPU."""

from facetrail.core.devices import parse_gpu_index
from facetrail.model.backend import Backend, load_onnx_network
from facetrail.model.bundle import ModelBundle
from facetrail_kernels.device import CPU, CudaDevice


def load_backend(model: ModelBundle, device_name: str, thread_count: int = 1) -> Backend:
    """Return the networks of `model` on `device_name`, "cpu" or "cuda:N". `thread_count` applies only to the CPU."""
    cuda_index = parse_gpu_index(device_name)
    if cuda_index is not None:
        from facetrail.model.torch_backend import load_torch_backend  # a run on the CPU never imports torch

        return load_torch_backend(model, CudaDevice(cuda_index), device_name)
    networks = {name: load_onnx_network(model.path / f"{name}.onnx", thread_count) for name in model.network_configs}
    # In stored models, "network" is the landmark network and "follower" is the tracking network.
    return Backend(CPU, networks["detector"], networks["network"], networks.get("follower"))
