"""Converts FFmpeg's frames, in any pixel format, to YUV images in display orientation."""

from functools import cache
from typing import NamedTuple

import numpy as np
from av import VideoFormat, VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from facetrail.core.types import YuvImage
from facetrail.video.alpha import discard_opaque_alpha, subsample_planes
from facetrail.video.color import create_color_transform
from facetrail.video.hdr import HDR_TRANSFERS, tone_map_planes
from facetrail.video.yuv import (
    BT601,
    BT709,
    BT2020,
    convert_rgb_to_yuv,
    convert_to_8_bits,
    get_yuv_to_rgb_matrix,
    letterbox_image,
)
from facetrail_kernels.device import Array

# The luma weights by FFmpeg's AVColorSpace; None is YCgCo. Other values are read as BT.601, as FFmpeg reads an untagged
# frame.
LUMA_WEIGHTS = {1: BT709, 4: (0.3, 0.11), 7: (0.212, 0.087), 8: None, 9: BT2020, 10: BT2020, 16: None, 17: None}
UNSPECIFIED = 2  # the H.273 code for unspecified primaries or an unspecified transfer function
CONVERTIBLE_COLORSPACES = {0, 1, 2, 4, 5, 6, 7, 9}  # the AVColorSpace values that FFmpeg can convert from
# Prefixes of the names of 16-bit gray and RGB pixel formats.
HIGH_DEPTH_FORMATS = "gray16", "ya16", "rgb48", "bgr48", "rgba64", "bgra64", "gbrp16", "gbrap16"
LIMITED_RANGE_BLACK = 16
# For each of Y, U and V: its plane's index, the byte offset of its first sample, and its samples' stride in bytes.
PLANAR_LAYOUT = (0, 0, 1), (1, 0, 1), (2, 0, 1)
NV12_LAYOUT = (0, 0, 1), (1, 0, 2), (1, 1, 2)  # NVDEC's format, with U and V interleaved in one plane


class Orientation(NamedTuple):
    """The transform from stored to displayed pixels: a clockwise rotation, and then a horizontal flip."""

    rotation_deg: int  # 0, 90, 180 or 270
    is_flipped: bool

    @classmethod
    def from_frame(cls, frame: VideoFrame) -> Orientation:
        """Return the orientation in the display matrix of `frame`, rounded to a multiple of 90 degrees."""
        # `frame.rotation` does not distinguish a flip from a rotation by 180 degrees.
        display_matrix = frame.side_data.get("DISPLAYMATRIX")
        if display_matrix is None:
            return UPRIGHT
        (a, b), (c, d) = np.frombuffer(bytes(display_matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        is_flipped = a * d - b * c < 0
        quadrant = round(np.arctan2(b, -a if is_flipped else a) / (np.pi / 2))
        return cls(quadrant % 4 * 90, is_flipped)

    def transform_plane(self, plane: np.ndarray) -> np.ndarray:
        """Return a rotated and flipped view of `plane` [H, W]."""
        rotated = np.rot90(plane, -self.rotation_deg // 90) if self.rotation_deg else plane
        return rotated[:, ::-1] if self.is_flipped else rotated


UPRIGHT = Orientation(rotation_deg=0, is_flipped=False)


class FrameConverter:
    """Converts a stream's frames to YUV images with the size and orientation of `first_frame`.

    Frames that are 8-bit 4:2:0 already are not copied.
    """

    def __init__(self, first_frame: VideoFrame, thread_count: int) -> None:
        self.size_px = first_frame.width, first_frame.height  # as stored, before the rotation
        self.orientation = Orientation.from_frame(first_frame)
        self._thread_count = thread_count
        self._reformatter = VideoReformatter()
        self._alpha_reformatter = VideoReformatter()
        self._max_16_bit_value = 0  # of all frames so far
        self._has_seen_nonzero_alpha = False
        icc_profile = first_frame.side_data.get("ICC_PROFILE")
        self._icc_profile = None if icc_profile is None else bytes(icc_profile)

    def convert_frame(self, frame: VideoFrame, relative_aspect: float = 1) -> YuvImage:
        """Return `frame` as a standard-range 8-bit 4:2:0 image in display orientation.

        A frame of another size is letterboxed. `relative_aspect` is its pixel aspect divided by the first frame's.
        The color tags of `frame` may be overwritten.
        """
        format_name = _get_pixel_format_name(frame)
        is_resized = (frame.width, frame.height) != self.size_px
        luma_weights = LUMA_WEIGHTS.get(frame.colorspace, BT601)
        transfer = frame.color_trc
        primaries = frame.color_primaries
        alpha = self._extract_alpha(frame)
        if transfer in HDR_TRANSFERS:
            image = tone_map_planes(self._reformat_frame(frame, Colorspace.BT2020, alpha), transfer, primaries)
        elif format_name in ("yuv420p", "yuvj420p", "nv12") and not is_resized:
            is_full_range = frame.color_range == ColorRange.JPEG or format_name == "yuvj420p"
            image = YuvImage(_get_plane_views(frame), get_yuv_to_rgb_matrix(luma_weights, is_full_range))
        elif format_name.startswith(HIGH_DEPTH_FORMATS):
            rgb_16_bit = frame.to_ndarray(format="rgb48le")
            self._max_16_bit_value = max(self._max_16_bit_value, int(rgb_16_bit.max()))
            image = convert_rgb_to_yuv(convert_to_8_bits(rgb_16_bit, self._max_16_bit_value), alpha)
        elif frame.format.is_rgb or frame.format.has_palette:
            image = YuvImage(
                self._reformat_frame(frame, Colorspace.ITU709, alpha), get_yuv_to_rgb_matrix(BT709, is_full_range=False)
            )
        else:
            # FFmpeg converts from only a few matrices. With equal source and target tags, the values are unchanged.
            frame.colorspace = Colorspace.ITU709
            image = YuvImage(
                self._reformat_frame(frame, Colorspace.ITU709, alpha),
                get_yuv_to_rgb_matrix(luma_weights, is_full_range=False),
            )
        to_srgb = None if transfer in HDR_TRANSFERS else create_color_transform(primaries, transfer, self._icc_profile)
        image = image._replace(alpha=alpha, srgb_transform=to_srgb)
        if is_resized:
            image = letterbox_image(image, *self.size_px, relative_aspect)
        return image._replace(
            planes=[self.orientation.transform_plane(plane) for plane in image.planes],
            alpha=None if image.alpha is None else self.orientation.transform_plane(image.alpha),
        )

    def _extract_alpha(self, frame: VideoFrame) -> np.ndarray | None:
        """Return the frame's alpha as uint8 [H, W], or None if every pixel is opaque.

        BGRA frames count as opaque until one has a nonzero alpha. The color tags of `frame` may be overwritten.
        """
        format_name = _get_pixel_format_name(frame)
        bit_depth = _get_alpha_bit_depth(format_name)
        if bit_depth is None:
            return None
        if format_name.startswith("yuva"):  # reading the plane avoids a conversion of the colors
            plane = frame.planes[3]
            byte_order = ">" if frame.format.is_big_endian else "<"
            dtype = np.dtype("u1" if bit_depth == 8 else f"{byte_order}u2")
            strides = plane.line_size, dtype.itemsize
            samples = np.ndarray((plane.height, plane.width), dtype, memoryview(plane), 0, strides)
            alpha = (samples >> (bit_depth - 8)).astype(np.uint8)
        else:
            frame.color_trc = frame.color_primaries = UNSPECIFIED  # FFmpeg rejects codes that it cannot convert
            rgba_format = "rgba" if bit_depth <= 8 else "rgba64le"
            rgba: np.ndarray = self._alpha_reformatter.reformat(frame, format=rgba_format).to_ndarray()
            alpha = (rgba[..., 3] >> 8 * (rgba.itemsize - 1)).astype(np.uint8)
        if format_name == "bgra" and not self._has_seen_nonzero_alpha:
            # Capture software writes RGB32 with a padding byte of 0, which FFmpeg reports as alpha.
            self._has_seen_nonzero_alpha = bool(alpha.any())
            if not self._has_seen_nonzero_alpha:
                return None
        return discard_opaque_alpha(alpha)

    def _reformat_frame(self, frame: VideoFrame, colorspace: Colorspace, alpha: np.ndarray | None) -> list[np.ndarray]:
        """Return `frame` as limited-range uint8 4:2:0 Y, U and V planes in `colorspace`. Overwrites its color tags.

        Pixels whose `alpha` (uint8 [H, W]) is 0 become black, and have no weight in the chroma.
        """
        frame.color_trc = frame.color_primaries = UNSPECIFIED  # FFmpeg rejects codes that it cannot convert
        if frame.colorspace not in CONVERTIBLE_COLORSPACES:
            frame.colorspace = colorspace
        converted_frame = self._reformatter.reformat(
            frame,
            format="yuv420p" if alpha is None else "yuv444p",
            dst_colorspace=colorspace,
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.MPEG,
            threads=self._thread_count,
        )
        if alpha is None:
            return _get_plane_views(converted_frame)
        return subsample_planes(_get_plane_views(converted_frame), alpha, LIMITED_RANGE_BLACK)


@cache
def _get_alpha_bit_depth(format_name: str) -> int | None:
    """Return the bits of alpha in the pixel format named `format_name`, or None if it has no alpha."""
    pixel_format = VideoFormat(format_name)
    if pixel_format.has_palette:
        return 8
    if len(pixel_format.components) in (2, 4):
        return pixel_format.components[-1].bits
    return None


def _get_pixel_format_name(frame: VideoFrame) -> str:
    """Return the name of the frame's pixel format. For a frame on a GPU, that is the format of its data."""
    return (frame.sw_format or frame.format).name


def _get_plane_views(frame: VideoFrame) -> list[Array]:
    """Return uint8 views of the Y, U and V of an 8-bit `frame`: CuPy arrays if it is on a GPU, else NumPy arrays."""
    components = NV12_LAYOUT if _get_pixel_format_name(frame) == "nv12" else PLANAR_LAYOUT
    create_view = _create_gpu_view if frame.format.name == "cuda" else _create_host_view
    planes = frame.planes
    return [create_view(planes[plane_index], offset, stride) for plane_index, offset, stride in components]


def _create_host_view(plane: VideoPlane, offset: int, stride: int) -> np.ndarray:
    """Return a uint8 [H, W] view of the samples of `plane` that start at byte `offset`, `stride` bytes apart."""
    return np.ndarray((plane.height, plane.width), np.uint8, memoryview(plane), offset, (plane.line_size, stride))


def _create_gpu_view(plane: VideoPlane, offset: int, stride: int) -> Array:
    """Return a view like that of `_create_host_view`, as a CuPy array, of a `plane` in GPU memory."""
    import cupy

    memory = cupy.cuda.UnownedMemory(plane.buffer_ptr, plane.line_size * plane.height, plane)
    pointer = cupy.cuda.MemoryPointer(memory, offset)
    return cupy.ndarray((plane.height, plane.width), np.uint8, pointer, (plane.line_size, stride))
