"""Detection of out-of-memory errors, whichever library raises them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from facetrail.core.errors import FacetrailError, InputMemoryError

# Lower-case fragments of the messages of libraries that report a failed allocation without a MemoryError.
ALLOCATION_FAILURE_MESSAGES = (
    "bad_alloc",  # C++ code, such as ONNX Runtime
    "bad allocation",  # the same, built with MSVC
    "failed to allocate",  # ONNX Runtime's arena, and OpenCV
    "cannot allocate memory",  # the text of ENOMEM
    "can't start new thread",  # no address space for a stack
    "failed to map segment",  # no address space for a shared library
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, FacetrailError):
        return False
    message = str(error).lower()
    return any(fragment in message for fragment in ALLOCATION_FAILURE_MESSAGES)


@contextmanager
def translate_memory_errors(input_name: str | os.PathLike[str]) -> Iterator[None]:
    """Raise a failed allocation in the block as an InputMemoryError that names `input_name`."""
    try:
        yield
    except InputMemoryError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise InputMemoryError(f"{input_name}: ran out of memory") from error
        raise
