"""Kernels run, and are cached safely, with a read-only installation and no home directory."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from support.commands import run_command
from support.permissions import restrict_command

KERNEL_SOURCE = """
from facetrail_kernels.compilation import jit_cached

@jit_cached
def add_one(x):
    return x + 1
"""
SCRIPT = """
import os
from facetrail_kernels.cache_directory import configure_cupy_cache
from kernel import add_one

configure_cupy_cache()
os.makedirs(os.environ["CUPY_CACHE_DIR"], exist_ok=True)
print(add_one(1), len(add_one.stats.cache_hits), os.environ["CUPY_CACHE_DIR"])
"""


@pytest.fixture
def cache_directory(tmp_path):
    """Create tmp/, and return the path of the fallback kernel cache in it, which does not exist yet."""
    (tmp_path / "tmp").mkdir()
    return tmp_path / f"tmp/facetrail-kernels-{os.geteuid()}"


@pytest.fixture
def run_kernel(tmp_path, cache_directory):
    """Return a function that starts a process, and returns its number of cache hits and CuPy's cache directory."""
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "kernel.py").write_text(KERNEL_SOURCE)
    site_directory.chmod(0o555)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "XDG_", "CUPY_"))}
    environment |= {"HOME": str(site_directory / "none"), "TMPDIR": str(cache_directory.parent)}

    def run_process():
        output = run_command(
            restrict_command([sys.executable, "-c", SCRIPT]), cwd=site_directory, env=environment
        ).stdout
        return_value, hit_count, cupy_directory = output.decode().split()
        assert return_value == "2"
        return int(hit_count), Path(cupy_directory)

    return run_process


def test_the_second_process_hits_the_cache(run_kernel, cache_directory):
    assert run_kernel() == (0, cache_directory / "cupy")
    assert run_kernel() == (1, cache_directory / "cupy")
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("directory_fault", ["symlink", "writable", "other owner", "file"])
def test_an_untrusted_directory_is_not_used(run_kernel, cache_directory, tmp_path, directory_fault):
    run_kernel()
    if directory_fault == "symlink":
        cache_directory.symlink_to(cache_directory.rename(tmp_path / "target"))
    elif directory_fault == "writable":
        cache_directory.chmod(0o777)
    elif directory_fault == "file":
        shutil.rmtree(cache_directory)
        cache_directory.touch()
    elif os.geteuid() == 0:
        os.chown(cache_directory, 12345, -1)
    else:
        pytest.skip("only root can change a directory's owner")
    hit_count, cupy_directory = run_kernel()
    assert hit_count == 0
    assert not cupy_directory.is_relative_to(cache_directory)
    assert list(cache_directory.parent.iterdir()) == [cache_directory]
