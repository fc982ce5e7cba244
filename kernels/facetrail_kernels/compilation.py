"""The decorators that compile CPU kernels with Numba, and cache them between runs."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import getfile
from pathlib import Path
from typing import Any
from zlib import crc32

import numba
from numba.extending import is_jitted

from facetrail_kernels.cache_directory import get_private_cache_directory

# Reassociation lets sums vectorize. NaN keeps its meaning, which full fastmath would not allow.
_jit = partial(numba.njit, no_cfunc_wrapper=True, error_model="numpy", fastmath={"reassoc", "contract", "arcp", "nsz"})
# Decorates a function that only compiled code calls. Omitting the Python wrapper shortens the first compilation.
jit_internal = _jit(no_cpython_wrapper=True)


@cache
def _compute_checksum(module_name: str) -> int:
    """Return a checksum of a module's source, its numeric globals and the modules whose kernels it imports."""
    module = sys.modules[module_name]
    global_values = vars(module).values()
    dependencies = sorted({value.py_func.__module__ for value in global_values if is_jitted(value)} - {module_name})
    numeric_constants = [value for value in global_values if isinstance(value, int | float)]
    source = Path(getfile(module)).read_bytes()
    return crc32(source + repr([*numeric_constants, *map(_compute_checksum, dependencies)]).encode())


def jit_cached(function: Callable[..., Any]) -> Any:
    """Return `function` as a kernel that releases the GIL, is compiled on its first call, and is cached on disk.

    This appends a checksum of the source to `function.__qualname__`.
    """
    # The qualified name names the cache files. Numba watches only the function's own file, so without the checksum an
    # upgrade would leave outdated helpers in the cache.
    function.__qualname__ += f"_{_compute_checksum(function.__module__):08x}"
    kernel = _jit(nogil=True)(function)
    if is_jitted(kernel):  # NUMBA_DISABLE_JIT leaves a plain function
        try:
            kernel.enable_caching()
        except RuntimeError:  # none of NUMBA_CACHE_DIR, __pycache__ and the home directory is writable
            _enable_private_caching(kernel)
    return kernel


def _enable_private_caching(kernel: Any) -> None:
    """Cache `kernel` under TMPDIR. If there is no trusted directory there, every process compiles it again."""
    directory = get_private_cache_directory()
    if directory is None:
        return
    # Numba reads the setting only here. It is restored so that the caller's own kernels are unaffected.
    config: Any = numba.config
    configured_directory = config.CACHE_DIR
    config.CACHE_DIR = str(directory / "numba")
    try:
        with suppress(RuntimeError):  # the file system is read-only or full
            kernel.enable_caching()
    finally:
        config.CACHE_DIR = configured_directory
