"""Reads a directory of numbered images as the frames of a video."""

from collections.abc import Callable, Iterator
from pathlib import Path

from facetrail.core.errors import InputChangedError, InputError, InputMemoryError
from facetrail.core.filenames import list_sequence_images
from facetrail.core.types import YuvImage

# Returns a file's first image and the description of its corruption, if any. Raises InputError.
type ImageLoader = Callable[[Path], tuple[YuvImage, str | None]]


class ImageSequence:
    """The images in `directory` in numeric order, `fps` per second. `load_image` reads each file."""

    def __init__(self, directory: Path, fps: float, load_image: ImageLoader) -> None:
        self._directory = directory
        self._fps = fps
        self._load_image = load_image
        self.progress_fraction = 0.0  # of the files
        self.error_messages: list[str] = []  # one for each corrupt or unreadable file

    @property
    def damage(self) -> str | None:
        """A corruption message with the number of `error_messages` and the first one, or None if there are none."""
        if not self.error_messages:
            return None
        return f"damaged images: {len(self.error_messages)}, such as {self.error_messages[0]}"

    def iter_timed_images(self) -> Iterator[tuple[float, YuvImage]]:
        """Yield the time in seconds and the image of each readable file. An unreadable one leaves a gap in time.

        Updates `progress_fraction` and `error_messages`. Raises InputChangedError and InputMemoryError.
        """
        paths = list_sequence_images(self._directory)
        for image_index, path in enumerate(paths):
            self.progress_fraction = (image_index + 1) / len(paths)
            try:
                image, corruption_message = self._load_image(path)
            except InputChangedError, InputMemoryError:
                raise
            except InputError as error:
                self.error_messages.append(str(error))
                continue
            yield round(image_index / self._fps, 6), image
            if corruption_message:  # after the yield, since the consumer may stop before this image
                self.error_messages.append(f"{path}: {corruption_message}")
