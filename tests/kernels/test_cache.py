"""A compiled kernel is cached between runs, and is compiled again when any of its dependencies changes."""

import sys

from support.commands import run_command

KERNEL_SOURCE = """
from constants import OFFSET
from facetrail_kernels.compilation import jit_cached
from helper import scale_value

@jit_cached
def kernel(value):
    return scale_value(value) + OFFSET
"""
HELPER_TEMPLATE = """
from facetrail_kernels.compilation import jit_internal

@jit_internal
def scale_value(value):
    return {factor} * value
"""
SCRIPT = "from kernel import kernel; print(kernel(10), len(kernel.stats.cache_hits))"


def test_a_kernel_is_recompiled_if_and_only_if_a_dependency_changes(tmp_path):
    def run_kernel(factor, offset):
        """Write the dependencies, and return the kernel's result and number of cache hits in a new process."""
        (tmp_path / "helper.py").write_text(HELPER_TEMPLATE.format(factor=factor))
        (tmp_path / "constants.py").write_text(f"OFFSET = {offset}")
        return_value, hit_count = run_command([sys.executable, "-B", "-c", SCRIPT], cwd=tmp_path).stdout.split()
        return int(return_value), int(hit_count)

    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    assert run_kernel(factor=2, offset=1) == (21, 0)
    assert run_kernel(factor=2, offset=1) == (21, 1)
    assert run_kernel(factor=3, offset=1) == (31, 0)
    assert run_kernel(factor=3, offset=4) == (34, 0)
