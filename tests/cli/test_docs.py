"""Runs the code blocks of the manual verbatim, and each installation method."""

import os
import shutil
import sys
import sysconfig
import venv

import av
import pyarrow.parquet as pq
import pytest

from facetrail import read_rows
from support.commands import (
    DEMO_VIDEO,
    FACETRAIL_ENVIRONMENT,
    REPOSITORY_ROOT,
    parse_json_lines,
    read_code_blocks,
    run_command,
    run_shell,
)

SOURCE_DIRECTORIES = "plugin", "kernels", "train", "demo"


def run_page(page, directory, environment=FACETRAIL_ENVIRONMENT):
    """Run each shell block of `page` in `directory`, and then its Python blocks as one script.

    Blocks with --ray are skipped, since the cluster tests run them.
    """
    blocks = [(language, code) for language, code in read_code_blocks(page) if "--ray" not in code]
    assert blocks
    for language, code in blocks:
        if language == "sh":
            run_shell(code, cwd=directory, env=environment, input=b"")
    script = "".join(code for language, code in blocks if language == "python")
    run_command(["python", "-c", script], cwd=directory, env=environment)


def count_frames(path):
    """Return the number of decoded video frames in `path`."""
    with av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.fixture
def checkout(tmp_path):
    """Return a temporary copy of the files that an installation is built from."""
    for directory_name in SOURCE_DIRECTORIES:
        shutil.copytree(
            REPOSITORY_ROOT / directory_name,
            tmp_path / "checkout" / directory_name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for directory_name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / directory_name, tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.fixture
def new_environment(tmp_path):
    """Return the variables of a new virtual environment without facetrail.

    A .pth file gives it the dependencies of the current environment, so that pip downloads nothing.
    """
    venv_directory = tmp_path / "environment"
    venv.create(venv_directory, with_pip=True)
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip_settings = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1"}
    environment = (
        os.environ | pip_settings | {"PATH": f"{venv_directory}/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    )
    run_shell("! python -c 'import facetrail' 2>/dev/null", env=environment, cwd=tmp_path)
    return environment


def test_readme_runs_in_a_new_environment(checkout, new_environment):
    run_page("README.md", checkout, new_environment)
    assert count_frames(checkout / "drawn.mp4") == 50
    assert (checkout / "out/_facetrail/report.html").exists()


@pytest.mark.parametrize(
    "install_command",
    [
        "pip wheel . -w ../wheels && pip install ../wheels/facetrail-*.whl",
        'git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a && pip install "git+file://$PWD"',
    ],
    ids=["wheel", "git"],
)
def test_installed_package_runs_without_the_checkout(checkout, new_environment, tmp_path, install_command):
    run_shell(install_command, cwd=checkout, env=new_environment)
    shutil.rmtree(checkout)
    run_shell(
        f"facetrail run '{DEMO_VIDEO}' -o out --model accurate && facetrail report out",
        cwd=tmp_path,
        env=new_environment,
    )
    assert read_rows(tmp_path / "out/astronaut.mp4.parquet").face_id.tolist() == [0] * 50


@pytest.fixture
def work_directory(finished_run_directory, tmp_path):
    """Return a temporary directory whose videos/ has the valid inputs of the session's run."""
    shutil.copytree(
        finished_run_directory / "videos", tmp_path / "videos", ignore=shutil.ignore_patterns("cut.*", "empty.*")
    )
    return tmp_path


def test_recipes_page_produces_the_documented_outputs(work_directory):
    run_page(
        "docs/recipes.md",
        work_directory,
        FACETRAIL_ENVIRONMENT | {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "2"},
    )
    assert len(parse_json_lines((work_directory / "rows.jsonl").read_text())) == 50
    trimmed_rows = read_rows(work_directory / "part.parquet")
    assert len(trimmed_rows.frame) == 25
    assert trimmed_rows.time_s[0] == 0
    assert trimmed_rows.points_px.max() < 640
    assert count_frames(work_directory / "clip.mp4.face0.mp4") == count_frames(work_directory / "small.webm") == 50
    for relative_path in ("covered.mp4", "mouths/clip.mp4/face0.mp4", "upright.face0.mp4"):
        assert count_frames(work_directory / relative_path) == 50
    assert pq.read_table(work_directory / "measures.parquet").num_rows == 110
    assert (
        0 < pq.read_table(work_directory / "sharded").num_rows < pq.read_table(work_directory / "out").num_rows == 114
    )


@pytest.mark.parametrize("page", ["docs/python.md", "docs/pictures.md", "docs/export.md", "docs/clips.md"])
def test_page_runs_without_errors(work_directory, page):
    run_command([sys.executable, "-m", "facetrail", "run", "videos", "-o", "out"], cwd=work_directory)
    run_page(page, work_directory)
