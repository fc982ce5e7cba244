"""Stores all training images in the layout that the crop kernel of inference reads."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facetrail.core.types import YuvImage
from facetrail.video.yuv import convert_rgb_to_yuv, make_frame_batch
from facetrail_kernels.crop import crop_frames_into
from facetrail_kernels.device import CPU, CudaDevice, Device
from facetrail_kernels.frames import FrameBatch
from facetrail_train.device import copy_to_device, get_training_device


class ImageStore:
    """The training images in YUV. They are on the host, and `extract_crops` copies them to the training device."""

    def __init__(self) -> None:
        self._images: list[YuvImage] = []
        self._host_frames: FrameBatch | None = None
        self._device_copy: tuple[Device, Tensor, FrameBatch] | None = None

    @property
    def frames(self) -> FrameBatch:
        """All images as a batch on the host."""
        if self._host_frames is None:
            self._host_frames = make_frame_batch(self._images)
        return self._host_frames

    def add_images(self, rgb_images: Iterable[np.ndarray]) -> np.ndarray:
        """Store uint8 RGB images, and return their indices."""
        first_index = len(self._images)
        self._images += map(convert_rgb_to_yuv, rgb_images)
        self._host_frames = None
        self._device_copy = None
        return np.arange(first_index, len(self._images))

    def _get_device_copy(self) -> tuple[Device, Tensor, FrameBatch]:
        """Return the kernel's device, the frame descriptors on it, and the batch that owns the frames' memory.

        The first call after `add_images` copies the images to the training device.
        """
        if self._device_copy is None:
            kernel_device = CudaDevice(get_training_device().index) if get_training_device().type == "cuda" else CPU
            frames = make_frame_batch(self._images, device=kernel_device)
            self._device_copy = kernel_device, copy_to_device(frames.descriptors), frames
        return self._device_copy

    def extract_crops(
        self, image_indices: Tensor, crop_to_image: Tensor, side_px: int, channel_count: int = 3
    ) -> Tensor:
        """Return float32 crops [N, C, S, S], from 0 to 255, of `image_indices` [N] by `crop_to_image` [N, 2, 3]."""
        crops_shape = len(image_indices), side_px, side_px, channel_count
        crops = torch.empty(crops_shape, dtype=torch.uint8, device=image_indices.device)
        kernel_device, frame_descriptors, _ = self._get_device_copy()
        tensors = frame_descriptors[image_indices], crop_to_image.float().contiguous(), crops
        buffers: list[Any] = [np.uint64(tensor.data_ptr()) if tensor.is_cuda else tensor.numpy() for tensor in tensors]
        stream_context: Any = nullcontext()
        if crops.is_cuda:
            # On torch's stream, the kernel becomes part of a CUDA graph that is being captured.
            stream_context = kernel_device.xp.cuda.Stream.from_external(torch.cuda.current_stream())
        with stream_context:
            crop_frames_into(kernel_device, buffers[0], buffers[1], buffers[2], crops.shape)
        return crops.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
