"""Operations on 8-bit YUV 4:2:0 images, the only pixel format that the crop kernel reads."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from facetrail.core.types import YuvImage
from facetrail.video.alpha import composite_over_black, subsample_planes, upsample_chroma
from facetrail_kernels.device import CPU, Array, Device
from facetrail_kernels.frames import FrameBatch

# The weights of red and blue in luma, by standard.
BT601 = 0.299, 0.114
BT709 = 0.2126, 0.0722
BT2020 = 0.2627, 0.0593
INTEGER_WHITE_LEVELS = 255, 1023, 4095, 65535  # of 8, 10, 12 and 16 bits


@cache
def get_yuv_to_rgb_matrix(luma_weights: tuple[float, float] | None, is_full_range: bool) -> np.ndarray:
    """Return the float32 [3, 4] matrix for which RGB = matrix @ (Y, U, V, 1).

    `luma_weights` are the weights of red and blue in luma, or None for YCgCo.
    """
    if luma_weights is None:
        matrix = np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]])
    else:
        red_weight, blue_weight = luma_weights
        green_weight = 1 - red_weight - blue_weight
        v_scale = 2 * (1 - red_weight)
        u_scale = 2 * (1 - blue_weight)
        matrix = np.array(
            [
                [1, 0, v_scale],
                [1, -u_scale * blue_weight / green_weight, -v_scale * red_weight / green_weight],
                [1, u_scale, 0],
            ]
        )
    if not is_full_range:
        matrix *= [255 / 219, 255 / 224, 255 / 224]
    black_yuv = [0 if is_full_range else 16, 128, 128]
    return np.column_stack([matrix, -matrix @ black_yuv]).astype(np.float32)


def convert_rgb_with_array_ops(rgb: Array) -> YuvImage:
    """Convert `rgb` (uint8 [H, W, 3]) to full-range BT.601 with operations that NumPy and CuPy both have.

    On a CPU this is far slower than OpenCV.
    """
    to_rgb = get_yuv_to_rgb_matrix(BT601, is_full_range=True)
    height, width = rgb.shape[:2]
    padded = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge").astype(np.float32)
    luma, *chroma_planes = (
        red_weight * padded[..., 0] + green_weight * padded[..., 1] + blue_weight * padded[..., 2]
        for red_weight, green_weight, blue_weight in np.linalg.inv(to_rgb[:, :3]).tolist()
    )
    u, v = (128 + plane.reshape(len(plane) // 2, 2, -1, 2).mean((1, 3)) for plane in chroma_planes)
    return YuvImage([(plane + 0.5).clip(0, 255).astype(np.uint8) for plane in (luma[:height, :width], u, v)], to_rgb)


def convert_rgb_to_yuv(rgb: Array, alpha: np.ndarray | None = None) -> YuvImage:
    """Convert `rgb` (uint8 [H, W, 3], of NumPy or CuPy) to full-range BT.601, on the same device.

    `alpha` (uint8 [H, W]) is supported for NumPy arrays only.
    """
    if not isinstance(rgb, np.ndarray):
        return convert_rgb_with_array_ops(rgb)
    import cv2

    height, width = rgb.shape[:2]
    padded = cv2.copyMakeBorder(np.ascontiguousarray(rgb), 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    luma, v, u = cv2.split(cv2.cvtColor(padded, cv2.COLOR_RGB2YCrCb))
    if alpha is not None:
        planes = subsample_planes([plane[:height, :width] for plane in (luma, u, v)], alpha, black_level=0)
        return YuvImage(planes, get_yuv_to_rgb_matrix(BT601, is_full_range=True), alpha)
    u, v = (cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in (u, v))
    return YuvImage((luma[:height, :width], u, v), get_yuv_to_rgb_matrix(BT601, is_full_range=True))


def convert_yuv_to_rgb(image: YuvImage) -> np.ndarray:
    """Return the sRGB colors of `image` as uint8 [H, W, 3], not multiplied by `image.alpha`.

    Use `flatten_image` for an output that does not apply the alpha itself.
    """
    import cv2

    luma, *chroma_planes = map(np.ascontiguousarray, image.planes)
    if image.alpha is None:
        u, v = (cv2.resize(plane, None, fx=2, fy=2)[: len(luma), : luma.shape[1]] for plane in chroma_planes)
    else:
        u, v = upsample_chroma(chroma_planes, image.alpha)
    rgb = cv2.transform(cv2.merge([luma, u, v]), image.yuv_to_rgb)
    return rgb if image.srgb_transform is None else image.srgb_transform(rgb)


def flatten_image(image: YuvImage) -> np.ndarray:
    """Return `image` as it is displayed on a black background, as uint8 [H, W, 3]."""
    return composite_over_black(convert_yuv_to_rgb(image), image.alpha)


def upload_image(image: YuvImage, device: Device) -> YuvImage:
    """Return `image` with its planes on `device`, copied in one transfer unless they are there. It is thread-safe."""
    planes = image.planes
    if isinstance(planes[0], device.xp.ndarray):
        return image
    offsets = [0, *accumulate(plane.size for plane in planes)]

    def split_planes(buffer: Array) -> list[Array]:
        """Return views of the flat `buffer` that have the shapes of `planes`."""
        offset_ranges = pairwise(offsets)
        return [
            buffer[start_offset:end_offset].reshape(plane.shape)
            for plane, (start_offset, end_offset) in zip(planes, offset_ranges, strict=True)
        ]

    def fill_buffer(buffer: np.ndarray) -> None:
        """Copy `planes` into the flat `buffer`."""
        for plane_view, plane in zip(split_planes(buffer), planes, strict=True):
            plane_view[:] = plane

    return image._replace(planes=split_planes(device.upload_bytes(offsets[-1], fill_buffer)))


def make_frame_batch(images: Sequence[YuvImage], pixel_aspect: float = 1.0, device: Device = CPU) -> FrameBatch:
    """Return `images` as a batch that the kernels of `device` can read. For a GPU they are uploaded first."""
    planes = [(upload_image(image, device) if device.is_cuda else image).planes for image in images]
    return FrameBatch.from_planes(planes, np.array([image.yuv_to_rgb for image in images]), pixel_aspect, device)


def convert_to_8_bits(values: np.ndarray, previous_max: float = 0) -> np.ndarray:
    """Scale integer or float `values` of any shape to uint8, with the white level inferred from their maximum.

    Cameras store 8, 10 or 12 bits in 16, and floats may range from 0 to 1. `previous_max` is the maximum of a video's
    earlier frames, which keeps a dark frame from being brightened.
    """
    values = np.nan_to_num(values)
    max_value = max(previous_max, float(values.max()))
    white_levels = (1, *INTEGER_WHITE_LEVELS) if values.dtype.kind == "f" else INTEGER_WHITE_LEVELS
    white_level = next((level for level in white_levels if max_value <= level), max_value)
    return (values * np.float32(255 / white_level) + 0.5).clip(0, 255).astype(np.uint8)


def letterbox_image(image: YuvImage, width: int, height: int, relative_aspect: float = 1) -> YuvImage:
    """Scale `image` to fit `width` x `height` pixels, centered between black borders, and return the result.

    `relative_aspect` is the pixel aspect of `image` divided by that of the result. If `image` has that size already,
    it is returned unchanged.
    """
    import cv2

    source_height, source_width = image.planes[0].shape
    if (source_width, source_height) == (width, height):
        return image
    stretched_width = source_width * relative_aspect
    scale = min(width / stretched_width, height / source_height)
    # The borders are even, so that the chroma planes' borders are integers.
    left_border = 2 * int((width - scale * stretched_width) / 4)
    top_border = 2 * int((height - scale * source_height) / 4)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC

    def letterbox_plane(plane: np.ndarray, border_value: float, subsampling: int) -> np.ndarray:
        """Return `plane` resized and padded with `border_value`. A sample spans `subsampling` pixels on each axis."""
        border_x = left_border // subsampling
        border_y = top_border // subsampling
        target_size = (
            math.ceil((width - 2 * left_border) / subsampling),
            math.ceil((height - 2 * top_border) / subsampling),
        )
        resized = cv2.resize(np.ascontiguousarray(plane), target_size, interpolation=interpolation)
        return cv2.copyMakeBorder(
            resized, border_y, border_y, border_x, border_x, cv2.BORDER_CONSTANT, value=border_value
        )

    black_yuv = np.linalg.solve(image.yuv_to_rgb[:, :3], -image.yuv_to_rgb[:, 3]).round().tolist()
    planes = [letterbox_plane(*arguments) for arguments in zip(image.planes, black_yuv, (1, 2, 2), strict=True)]
    alpha = None if image.alpha is None else letterbox_plane(image.alpha, border_value=0, subsampling=1)
    return image._replace(planes=planes, alpha=alpha)
