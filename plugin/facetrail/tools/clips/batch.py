"""Applies a function to one video or to a directory of videos, and provides each video's table."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from facetrail.core.devices import get_usable_core_count
from facetrail.core.errors import FacetrailError, InputError, UsageError
from facetrail.core.filenames import build_table_path, decode_filename
from facetrail.core.memory import translate_memory_errors
from facetrail.core.options import Options
from facetrail.core.output import STDIO_PATH
from facetrail.engine.tracer import Tracer
from facetrail.runner.inputs import InputFiles
from facetrail.tables import Format
from facetrail.tables.readers import TableReader
from facetrail.tables.writers import write_parquet
from facetrail.video.input_version import pin_input


@dataclass
class VideoBatch:
    """The videos at `source`, a file or a directory. `on_warning` is called with each warning or error message.

    `table_source` is one video's table or a run's output directory. If it is None, tables are computed with `model` on
    `device`, as `run` would compute them.
    """

    source: Path
    table_source: Path | None
    model: str | os.PathLike[str]
    device: str
    sequence_fps: float | None
    on_warning: Callable[[str], None]

    def __post_init__(self) -> None:
        """List the inputs, and divide the cores among them. Raises UsageError for a pipe or an unsuitable table."""
        if self.source == STDIO_PATH:
            raise UsageError("-: the video is read twice, so give a file")
        self._inputs = InputFiles([self.source], None, bool(self.sequence_fps))
        self._stop_event = Event()
        self.is_single_video = [path for path, _ in self._inputs.named_paths] == [self.source]
        self.is_complete = True  # until `report_error` is called
        self.thread_count = max(1, get_usable_core_count() // max(1, len(self._inputs.named_paths)))
        if self.table_source and not (self.is_single_video or self.table_source.is_dir()):
            raise UsageError(
                f"--table {self.table_source}: for a directory of videos, give the output directory of `run`"
            )

    @cached_property
    def tracer(self) -> Tracer:
        """The Tracer that computes tables. It is loaded on first use."""
        return Tracer(self.model, self.device, threads=self.thread_count)

    def report_error(self, message: str) -> None:
        """Mark the batch as incomplete, and pass `message` to `on_warning`."""
        self.is_complete = False
        self.on_warning(message)

    def raise_if_stopped(self, *_: object) -> None:
        """Raise KeyboardInterrupt if the batch has stopped. As a progress callback, it lets Ctrl-C end every thread."""
        if self._stop_event.is_set():
            raise KeyboardInterrupt

    @contextmanager
    def open_table(self, source: Path, relative_path: Path) -> Iterator[TableReader]:
        """Yield the table of the video `source`: a stored one, or a temporary one that is computed now.

        `relative_path` is the video's path in the batch. Raises InputError if the directory `table_source` has no table
        for it.
        """
        if self.table_source and self.table_source.is_dir():
            table_paths = [
                self.table_source / build_table_path(relative_path, table_format.extension) for table_format in Format
            ]
            if not any(map(os.path.isfile, table_paths)):
                raise InputError(f"{source}: has no table in {self.table_source}")
            yield TableReader(next(filter(os.path.isfile, table_paths)))
        elif self.table_source:
            yield TableReader(self.table_source)
        else:
            options = Options(sequence_fps=self.sequence_fps)
            video = self.tracer.video(
                source, options, name=decode_filename(relative_path.as_posix()), on_progress=self.raise_if_stopped
            )
            with TemporaryDirectory() as directory:
                path = Path(directory, "table.parquet")
                with path.open("wb") as file:
                    write_parquet(file, video, lambda: video.metadata)
                try:
                    yield TableReader(path)
                except InputError as error:
                    # The temporary table's path means nothing to the user, so the video's path replaces it.
                    error.args = (str(error).replace(str(path), str(source)),)
                    raise

    def map_videos[Result](self, function: Callable[[Path, Path], Result]) -> list[Result]:
        """Call `function(source, relative_path)` for each video, and return the results in order.

        A directory's videos are processed concurrently. One that raises FacetrailError is reported, and has no result.
        """

        def process_video(source: Path, relative_path: Path) -> Result:
            """Call `function` and return its result. Every pass over `source` must read the same file version."""
            with translate_memory_errors(source), pin_input(source):
                return function(source, relative_path)

        def try_process_video(source: Path, relative_path: Path) -> list[Result]:
            """Return a list with the result of `process_video`, or an empty one after reporting its error."""
            try:
                return [process_video(source, relative_path)]
            except FacetrailError as error:
                self.report_error(str(error))
                return []

        if self.is_single_video:
            return [process_video(*self._inputs.named_paths[0])]
        for message in self._inputs.errors:
            self.report_error(message)
        with ThreadPoolExecutor(get_usable_core_count()) as pool:
            try:
                results_by_video = pool.map(lambda entry: try_process_video(*entry), self._inputs.named_paths)
                return [result for results in results_by_video for result in results]
            finally:
                self._stop_event.set()

    @property
    def skipped_files_message(self) -> str | None:
        """A message about the files in the directory that were skipped, or None if there are none."""
        return self._inputs.skipped_files_message
