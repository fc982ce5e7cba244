"""Reads the images that Pillow handles better than FFmpeg: tiled, multi-page, animated or CMYK ones."""

import re
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorTrc

from facetrail.core.errors import InputError
from facetrail.core.types import YuvImage
from facetrail.video.alpha import discard_opaque_alpha
from facetrail.video.color import BT709_PRIMARIES, convert_cmyk_to_srgb, create_color_transform
from facetrail.video.container import MAX_SIDE_PX, check_frame_size
from facetrail.video.convert import UPRIGHT, FrameConverter, Orientation
from facetrail.video.hdr import HDR_TRANSFERS
from facetrail.video.heif import read_color_codes
from facetrail.video.yuv import convert_rgb_to_yuv, convert_to_8_bits

if TYPE_CHECKING:
    from PIL import Image

# TIFF, WebP, and HEIF with AVIF.
SIGNATURE_PATTERN = re.compile(
    rb"II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(hei[cxms]|hev[cxms]|m[is]f[12]|avi[fs])", re.DOTALL
)
SIGNATURE_BYTES = 12
JPEG_SIGNATURE = b"\xff\xd8\xff"
# TIFF tags.
SUBFILE_TYPE_TAG = 254
BITS_PER_SAMPLE_TAG = 258
ORIENTATION_TAG = 274
# The clockwise rotation in degrees and the horizontal flip, by EXIF orientation code.
ORIENTATIONS = {
    2: (0, True),
    3: (180, False),
    4: (180, True),
    5: (90, True),
    6: (90, False),
    7: (270, True),
    8: (270, False),
}
PREVIEW_OR_MASK_FLAGS = 0b101  # in the value of SUBFILE_TYPE_TAG
DEFAULT_FRAME_DURATION_MS = 100  # for an animation that states none
PAGE_DURATION_MS = 1000  # for a file of several pages that is not an animation


def is_pillow_format(file: BinaryIO) -> bool:
    """Return whether `file` is seekable and in a format for `PillowReader`. Its position is restored."""
    if not file.seekable():
        return False
    start_offset = file.tell()
    prefix = file.read(SIGNATURE_BYTES)
    is_match = bool(SIGNATURE_PATTERN.match(prefix)) or (
        prefix.startswith(JPEG_SIGNATURE) and _is_profiled_cmyk_jpeg(file)
    )
    file.seek(start_offset)
    return is_match


def _is_profiled_cmyk_jpeg(file: BinaryIO) -> bool:
    """Return whether `file` is a CMYK JPEG with an ICC profile.

    FFmpeg converts CMYK to RGB by a fixed formula, after which the profile cannot be applied. The position of `file`
    is not restored.
    """
    from PIL.JpegImagePlugin import JpegImageFile

    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # about invalid EXIF tags
            image = JpegImageFile(file)
    except OSError, ValueError, SyntaxError:
        return False
    return image.mode == "CMYK" and bool(image.info.get("icc_profile"))


class PillowReader:
    """Reads the pages or animation frames of `file`, which was opened from `path`. Raises InputError."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        from PIL import Image
        from pillow_heif import register_heif_opener

        register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
        self._path = path
        self._file = file
        self.damage: str | None = None  # the corruption message, if a page after the first fails to decode
        try:
            # Pillow warns about unusual tags, and about large sizes, which are checked later.
            with warnings.catch_warnings(action="ignore"):
                self._image = Image.open(file, formats=["TIFF", "WEBP", "AVIF", "HEIF", "JPEG"])
                orientation_code = self._image.info.get("original_orientation")
                if not orientation_code:
                    orientation_code = self._image.getexif().get(ORIENTATION_TAG, 1)
        except Image.DecompressionBombError as error:
            raise InputError(f"{path}: is over the limit of {MAX_SIDE_PX}x{MAX_SIDE_PX}") from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise InputError(f"{path}: the image is damaged, or in a format that Pillow cannot read") from error
        self.orientation = Orientation(*ORIENTATIONS.get(orientation_code, UPRIGHT))
        self.is_animation = self._image.format in ("WEBP", "AVIF") and getattr(self._image, "is_animated", False)
        color_codes = read_color_codes(file) if self._image.format in ("AVIF", "HEIF") else None
        self._primaries, self._transfer = color_codes or (BT709_PRIMARIES, ColorTrc.IEC61966_2_1)

    def iter_timed_images(self) -> Iterator[tuple[float, YuvImage]]:
        """Yield the time in seconds and the upright image of each page, except for previews and masks.

        If the first page fails to decode, InputError is raised. A later failure sets `damage` and ends the iteration.
        """
        image = self._image
        time_ms = 0
        frame_count = 0
        # Pillow opens a HEIC on its primary image, which need not be the first. A JPEG's other images are previews.
        page_indices = [image.tell()] if image.format in ("HEIF", "MPO") else count()
        for page_index in page_indices:
            try:
                with warnings.catch_warnings(action="ignore"):
                    image.seek(page_index)
                    if page_index > 0 and getattr(image, "tag_v2", {}).get(SUBFILE_TYPE_TAG, 0) & PREVIEW_OR_MASK_FLAGS:
                        continue
                    check_frame_size(self._path, *image.size)
                    yuv_image = self._convert_page(image, page_index)
            except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
                if frame_count == 0:
                    raise InputError(f"{self._path}: the image is damaged ({str(error).strip()})") from error
                is_end_of_file = isinstance(error, EOFError) and not str(error).startswith("Invalid")
                if not is_end_of_file:
                    self.damage = f"frame {frame_count} failed to decode ({str(error).strip()})"
                return
            yield time_ms / 1000, yuv_image
            if self.is_animation:
                time_ms += image.info.get("duration") or DEFAULT_FRAME_DURATION_MS
            else:
                time_ms += PAGE_DURATION_MS
            frame_count += 1

    def _convert_page(self, image: Image.Image, page_index: int) -> YuvImage:
        """Return the current page of `image`, which has `page_index`, as an upright YUV image. HDR is tone mapped."""
        rgb = self._read_rgb(image, page_index)
        alpha = _extract_alpha(image)
        if self._transfer in HDR_TRANSFERS:
            if alpha is None:
                frame = VideoFrame.from_ndarray(rgb, format="rgb24")
            else:
                frame = VideoFrame.from_ndarray(np.dstack([rgb, alpha]), format="rgba")
            frame.color_primaries = self._primaries
            frame.color_trc = self._transfer
            return FrameConverter(frame, thread_count=1).convert_frame(frame)
        to_srgb = create_color_transform(self._primaries, self._transfer, image.info.get("icc_profile"))
        return convert_rgb_to_yuv(rgb, alpha)._replace(srgb_transform=to_srgb)

    def _read_rgb(self, image: Image.Image, page_index: int) -> np.ndarray:
        """Return the current page of `image`, which has `page_index`, as upright RGB, uint8 [H, W, 3]."""
        from PIL import ImageOps

        if image.mode in ("RGB", "RGBA") and 16 in getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE_TAG, ()):
            import cv2  # Pillow would keep only the upper byte of each channel

            self._file.seek(0)
            data = np.frombuffer(self._file.read(), np.uint8)
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
            _, pages = cv2.imdecodemulti(data, flags, range=(page_index, page_index + 1))
            if pages:
                return convert_to_8_bits(pages[0][..., ::-1])
        upright_image = ImageOps.exif_transpose(image)
        if upright_image.mode.startswith(("I", "F")):
            return convert_to_8_bits(np.asarray(upright_image)[..., None]).repeat(3, axis=2)
        if upright_image.mode == "CMYK":
            return convert_cmyk_to_srgb(upright_image)
        return np.asarray(upright_image.convert("RGB"))


def _extract_alpha(image: Image.Image) -> np.ndarray | None:
    """Return the upright alpha of the current page as uint8 [H, W], or None if every pixel is opaque."""
    from PIL import ImageOps

    if not image.has_transparency_data:
        return None
    return discard_opaque_alpha(np.asarray(ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")))
