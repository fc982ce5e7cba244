"""Start-up configuration of the main process and of worker processes."""

import gc
import multiprocessing
import os
import sys
from threading import Thread

# The net allocations that trigger a garbage collection. Importing Numba creates so many objects that, with the
# default, collections take much of the start-up time.
GC_ALLOCATION_THRESHOLD = 500_000


def init_worker() -> None:
    """Make this worker process exit with its parent, and configure its libraries for a fast start."""
    Thread(target=_exit_with_parent, daemon=True).start()
    # Arrow's own allocator starts by zeroing far more memory than a table needs.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    reduce_gc_frequency()
    # This blocks Numba's import of SciPy's BLAS, which takes 0.1 s and which no kernel uses.
    sys.modules.setdefault("scipy.linalg.cython_blas", None)  # type: ignore[arg-type]


def reduce_gc_frequency() -> None:
    """Raise this process's garbage collection threshold to GC_ALLOCATION_THRESHOLD."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


def _exit_with_parent() -> None:
    """Wait for the parent process to end, then exit with status 1. A hung worker never reads its closed pipe."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
