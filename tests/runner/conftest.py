import pytest


@pytest.fixture
def empty_working_directory(tmp_path, monkeypatch):
    """Change the working directory to `tmp_path` for the duration of the test."""
    monkeypatch.chdir(tmp_path)
