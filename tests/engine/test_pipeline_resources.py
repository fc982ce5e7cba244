"""The pipeline's use of memory and threads."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

from facetrail.core.options import Options
from facetrail.core.types import Frame
from facetrail.engine.pipeline import Pipeline
from facetrail.model.torch_backend import wrap_torch_module
from facetrail.tables import Format, writers
from facetrail.tables.schema import convert_to_batch
from facetrail.video.yuv import convert_rgb_to_yuv
from facetrail_kernels.device import CPU
from support.astronaut import compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL
from support.table_files import assert_same_rows, write_table_file


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def test_running_out_of_memory_halves_the_batch_size_and_changes_no_result(pipeline):
    class MemoryLimitedNetwork(torch.nn.Linear):
        """The default landmark network, which runs out of memory on more than two crops."""

        def forward(self, crops):
            if len(crops) > 2:
                raise torch.OutOfMemoryError
            return tuple(map(torch.from_numpy, pipeline.backend.landmark_network(crops.numpy())))

    limited_backend = pipeline.backend._replace(landmark_network=wrap_torch_module(MemoryLimitedNetwork(1, 1), CPU))
    limited_pipeline = Pipeline(DEFAULT_MODEL, limited_backend)
    images = [render_astronaut()[0]] * 9
    expected_rows = compute_pipeline_rows(pipeline, images, track=False)
    rows = compute_pipeline_rows(limited_pipeline, images, track=False)
    assert limited_pipeline.aligner.alignment_operation.batch_size == 2
    assert np.abs(rows.points_px - expected_rows.points_px).mean() < 0.1  # rounding can change a tree's branch


@pytest.mark.parametrize("table_format", Format)
def test_peak_memory_does_not_grow_with_the_frame_count(pipeline, tmp_path, monkeypatch, table_format):
    monkeypatch.setattr(writers, "ROW_GROUP_SIZE", 30)
    image = convert_rgb_to_yuv(render_astronaut((80, 80), image_size_px=(160, 160))[0])

    def measure_peak_bytes(frame_count):
        """Return the peak of traced memory while `frame_count` frames are processed and written to a table."""
        frames = (Frame(i, i / 25, image._replace(planes=copy.deepcopy(image.planes))) for i in range(frame_count))
        tracemalloc.start()
        batches = (convert_to_batch("a", rows) for rows in pipeline.iter_rows(frames, 1, Options(smooth=True)))
        write_table_file(
            tmp_path / f"table{table_format.extension}", batches, lambda: {"scheme": {"points": 68}}, table_format
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(20)  # triggers the lazy imports and kernel loads
    assert measure_peak_bytes(600) - measure_peak_bytes(100) < 200_000  # the extra rows alone would be twice that


def test_the_thread_count_does_not_change_the_rows(pipeline):
    shot_images = [render_astronaut((160 + 40 * np.sin(i / 6), 120))[0] for i in range(40)]
    images = shot_images + [np.zeros_like(shot_images[0])] * 20 + shot_images
    assert_same_rows(
        compute_pipeline_rows(pipeline, images, thread_count=4), compute_pipeline_rows(pipeline, images), tolerance=0
    )
