"""A stub pipeline that finds no faces, and an entry point that runs the command line with it instead of a model."""

import os
import signal
import time
from functools import partial
from unittest import mock

from facetrail import cli
from facetrail.core.types import Rows
from facetrail.model.backend import Backend
from facetrail.runner.pool import create_local_pool
from facetrail.runner.worker import load_worker_context
from facetrail_kernels.device import CPU
from support.models import FAKE_MODEL
from support.table_files import make_three_rows

# Tests trigger signals through --min-face, which reaches the worker process.
# With this value, the worker sends SIGINT to the process group, as a terminal does on Ctrl-C.
INTERRUPT_MIN_FACE = 99
# With this value plus a signal number, the worker sends that signal only to its parent, and then hangs.
SIGNAL_PARENT_MIN_FACE_BASE = 100


class FacelessPipeline:
    backend = Backend(CPU, None, None)

    def process_frames(self, frames, pixel_aspect, options, boxes, emit, is_live):
        """Emit a placeholder row for each selected frame, unless `options.min_face_px` triggers a signal."""
        row = Rows(*(column[1:2] for column in make_three_rows()))
        row = row._replace(points_px=row.points_px.repeat(34, 1), visibility=row.visibility.repeat(34, 1))
        for frame in frames:
            if options.min_face_px == INTERRUPT_MIN_FACE:
                os.killpg(0, signal.SIGINT)
                signal.pause()
            if options.min_face_px > SIGNAL_PARENT_MIN_FACE_BASE:
                os.kill(os.getppid(), int(options.min_face_px) - SIGNAL_PARENT_MIN_FACE_BASE)
                time.sleep(200)
            if frame.frame_index % options.every == 0:
                emit(row._replace(frame=row.frame * frame.frame_index))
            yield []


def load_faceless_worker(settings):
    """Return the context of a worker process whose pipeline is a FacelessPipeline."""
    with mock.patch("facetrail.engine.tracer.Pipeline", return_value=FacelessPipeline()):
        return load_worker_context(settings)


def run_faceless_cli():
    """Run the command in `sys.argv` with FacelessPipeline in every worker."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process inherits SIG_IGN
    with (
        mock.patch("facetrail.model.bundle.find_model", return_value=FAKE_MODEL),
        mock.patch(
            "facetrail.runner.pool.create_local_pool", partial(create_local_pool, load_context=load_faceless_worker)
        ),
    ):
        cli.main()
