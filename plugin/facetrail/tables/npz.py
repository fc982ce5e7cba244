"""NumPy's .npz format, written and read in batches."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, BinaryIO, NamedTuple
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from facetrail.core.types import NO_FACE, Rows, filter_faces
from facetrail.tables.metadata import JsonObject

# The size at which an array is moved from memory to a temporary file, and the size of that file's buffer. It is one
# memory page, since an archive has 14 arrays, and Python's default buffer is 128 KiB.
SPOOL_BYTES = 4096
# The fields of `Rows` are stored for faces only. These are also stored for every frame, as all_frame and so on.
PER_FRAME_FIELDS = "frame", "time_s", "shot"


class _SpooledArray(NamedTuple):
    file: IO[bytes]  # the raw bytes of the rows so far
    template: np.ndarray  # an array of length 0 with their dtype and shape


class NpzWriter(ExitStack):
    """Writes an .npz file whose arrays arrive in batches. Use it as a context manager.

    The arrays are collected in temporary files, since the header of an archive member contains its length.
    """

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[str, _SpooledArray] = {}

    def append(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Append each of `arrays` to the array of its name, along the first axis."""
        for name, array in arrays.items():
            if name not in self._arrays:
                spool_file = self.enter_context(SpooledTemporaryFile(SPOOL_BYTES, buffering=SPOOL_BYTES))  # noqa: SIM115
                self._arrays[name] = _SpooledArray(spool_file, array[:0].copy())
            self._arrays[name].file.write(array.tobytes())

    def save(self, file: BinaryIO, **extra_arrays: np.ndarray) -> None:
        """Write the appended arrays, and then `extra_arrays`, to `file` as an uncompressed archive."""
        with ZipFile(file, "w") as zip_file:
            for name, (spool_file, template) in self._arrays.items():
                row_shape = template.shape[1:]
                row_count = spool_file.tell() // (template.itemsize * math.prod(row_shape))
                header = npy.header_data_from_array_1_0(template) | {"shape": (row_count, *row_shape)}
                spool_file.seek(0)
                with zip_file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    shutil.copyfileobj(spool_file, member)
            for name, array in extra_arrays.items():
                with zip_file.open(f"{name}.npy", "w") as member:
                    npy.write_array(member, array)


def append_rows(archive: NpzWriter, rows: Rows) -> None:
    """Append the rows that have a face, and the per-frame fields of every frame, to `archive`."""
    is_first_in_frame = np.append(True, np.diff(rows.frame) > 0)
    archive.append(rows.take(rows.face_id != NO_FACE)._asdict())
    archive.append({f"all_{name}": getattr(rows, name)[is_first_in_frame] for name in PER_FRAME_FIELDS})


def read_header(path: Path) -> tuple[str, JsonObject]:
    """Return the video's name and the stored metadata of the table at `path`."""
    with np.load(path) as archive:
        return str(archive["video"]), json.loads(str(archive["metadata"]))


def iter_rows(path: Path, landmark_count: int, batch_size: int) -> Iterator[Rows]:
    """Yield the rows of the archive at `path`, `batch_size` frames at a time.

    The archive stores no row for a frame without a face, so its placeholder row is reconstructed.
    """
    with ZipFile(path) as zip_file:
        face_batches = _iter_array_batches(zip_file, Rows._fields, batch_size)
        frame_batches = _iter_array_batches(zip_file, [f"all_{name}" for name in PER_FRAME_FIELDS], batch_size)
        buffered_faces = Rows.empty(landmark_count)
        for frame_indices, times_s, shots in frame_batches:
            last_frame = frame_indices[-1]
            while not (buffered_faces.frame > last_frame).any():
                face_arrays = next(face_batches, None)
                if face_arrays is None:
                    break
                buffered_faces = Rows.join([buffered_faces, Rows(*face_arrays)])
            zero_rows = Rows(*(np.zeros((len(times_s), *column.shape[1:]), column.dtype) for column in buffered_faces))
            placeholder_rows = zero_rows._replace(
                frame=frame_indices, time_s=times_s, shot=shots, face_id=np.full_like(zero_rows.face_id, NO_FACE)
            )
            is_in_batch = buffered_faces.frame <= last_frame
            rows = Rows.join([buffered_faces.take(is_in_batch), placeholder_rows])
            buffered_faces = buffered_faces.take(~is_in_batch)
            rows = rows.take(np.argsort(rows.frame, kind="stable"))
            yield filter_faces(rows, rows.face_id != NO_FACE)


def _iter_array_batches(zip_file: ZipFile, array_names: Iterable[str], batch_size: int) -> Iterator[list[np.ndarray]]:
    """Yield lists with the next `batch_size` rows of each array in `array_names`. The arrays have equal lengths."""
    members = [zip_file.open(f"{name}.npy") for name in array_names]
    shapes, dtypes = zip(*map(_read_shape_and_dtype, members), strict=True)
    row_count = shapes[0][0]
    for _ in range(0, row_count, batch_size):
        yield [
            np.frombuffer(member.read(batch_size * dtype.itemsize * math.prod(shape[1:])), dtype).reshape(
                -1, *shape[1:]
            )
            for member, shape, dtype in zip(members, shapes, dtypes, strict=True)
        ]


def _read_shape_and_dtype(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Consume the header of an .npy file, and return the shape and dtype of its array."""
    npy.read_magic(member)
    shape, _, dtype = npy.read_array_header_1_0(member)
    return shape, dtype
