"""The pipeline on the torch backend, with CUDA kernels that are emulated on the host or run on a GPU."""

import numpy as np

from facetrail.engine.pipeline import Pipeline
from facetrail.model.torch_backend import load_torch_backend
from support.astronaut import align_image_rois, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL
from support.host_device import HostDevice


def assert_matches_cpu_backend(backend):
    """Assert that a short clip gives nearly the same rows on `backend` as on the CPU backend."""
    images = [render_astronaut((150 + 4 * frame_index, 120))[0] for frame_index in range(4)]
    expected_rows = compute_pipeline_rows(Pipeline(DEFAULT_MODEL, "cpu"), images)
    rows = compute_pipeline_rows(Pipeline(DEFAULT_MODEL, backend), images)
    assert rows.face_id.tolist() == expected_rows.face_id.tolist() == [0] * 4
    assert np.abs(rows.points_px - expected_rows.points_px).mean() < 0.5
    assert np.abs(rows.angles_deg - expected_rows.angles_deg).max() < 2


def test_torch_with_emulated_cuda_kernels_matches_the_cpu(tmp_path):
    assert_matches_cpu_backend(load_torch_backend(DEFAULT_MODEL, HostDevice(tmp_path), "cpu"))


def test_a_gpu_matches_the_cpu(gpu):
    assert_matches_cpu_backend(load_torch_backend(DEFAULT_MODEL, gpu, "cuda:0"))


def test_all_kernels_of_a_batch_are_launched_before_the_first_synchronization(tmp_path):
    events = []

    class EventRecordingDevice(HostDevice):
        """Appends its kernel launches and its blocking downloads to `events`."""

        def launch_kernel(self, *arguments):
            events.append("launch")
            super().launch_kernel(*arguments)

        def to_host(self, array):
            events.append("wait")
            return super().to_host(array)

    backend = load_torch_backend(DEFAULT_MODEL, EventRecordingDevice(tmp_path), "cpu")._replace(batch_px=1)
    aligner = Pipeline(DEFAULT_MODEL, backend).aligner
    events.clear()  # those of loading the model
    align_image_rois(aligner, render_astronaut()[0], [[160, 120, 125, 0]] * 2, single_pass=True)
    assert events.count("launch") > 8
    assert events == sorted(events)
