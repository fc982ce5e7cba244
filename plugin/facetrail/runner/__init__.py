"""Runs over many inputs: table names, resuming and worker processes. Importing only this package loads no library."""

import os

# Limits the time that a job may report no progress. It is far longer than a slow machine takes to compile the kernels,
# or to process a window of huge frames.
STALL_TIMEOUT_S = 600.0
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def limit_library_threads() -> None:
    """Limit numerical libraries that load later, in this process or a child, to one thread each.

    Their idle threads would otherwise spin on the cores that facetrail's own threads need.
    """
    os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, "1"))
