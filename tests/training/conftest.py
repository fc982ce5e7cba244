import pytest

from support.training import write_tiny_dataset


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with the tiny dataset and its recipe."""
    return write_tiny_dataset(tmp_path_factory.mktemp("data"))
