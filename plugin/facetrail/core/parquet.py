"""Reads Parquet files with memory use that is independent of their row count."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

# The read buffer of each column. Without it, an entire column chunk is loaded: a million rows if pandas wrote it.
COLUMN_BUFFER_BYTES = 1 << 16


def iter_parquet_batches(file: BinaryIO, batch_size: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `file` in batches of at most `batch_size` rows. `columns` defaults to all columns."""
    # With pre_buffer, pyarrow prefetches and retains the entire file.
    reader = pq.ParquetFile(file, pre_buffer=False, buffer_size=COLUMN_BUFFER_BYTES)
    yield from reader.iter_batches(batch_size, columns=columns, use_threads=False)
