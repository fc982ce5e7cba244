"""Resuming: a second run skips the tables that are up to date, and replaces only files that facetrail wrote."""

import json
import os
from dataclasses import asdict, replace

from facetrail.core.atomic import write_atomic
from facetrail.core.errors import InputError
from facetrail.core.types import hash_boxes
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.narrowing import RefusedRerun, find_narrowing_options
from facetrail.tables import FORMAT_VERSION, RESULTS_REVISION
from facetrail.tables.manifest import (
    JobResult,
    Manifest,
    compute_sample_hash,
    compute_table_hash,
    list_source_files,
    load_manifest,
)

OVERWRITE_ADVICE = "use another -o, or --overwrite"


def make_manifest(job: Job, settings: RunSettings) -> Manifest:
    """Return a manifest, without an outcome, of the current state of `job.source` and the settings of its table.

    Call it before the job runs, so that a file that grows meanwhile counts as changed. Raises OSError if the source is
    inaccessible, and InputError if it is neither a regular file nor a directory.
    """
    file_statuses = [path.stat() for path in list_source_files(job.source)]
    if not (job.source.is_file() or job.source.is_dir()):
        raise InputError(f"{job.source}: not a regular file; a pipe is read only as standard input, -")
    sample_hash = compute_sample_hash(job.source)
    table_settings = {
        "format_version": FORMAT_VERSION,
        "results_revision": RESULTS_REVISION,
        "video": job.video_name,
        "format": job.table_format.value,
        "model": settings.model.hash,
        "boxes": hash_boxes(job.boxes),
        "decoder": settings.decoder,
        **asdict(settings.options),
    }
    size_bytes = sum(status.st_size for status in file_statuses)
    modified_ns = max((status.st_mtime_ns for status in file_statuses), default=0)
    return Manifest(str(job.source.resolve()), size_bytes, modified_ns, sample_hash, table_settings)


def read_table_manifest(job: Job) -> Manifest | None:
    """Return the manifest of the file at the job's table path, or None unless facetrail wrote exactly that file."""
    return load_manifest(job.output_directory, job.table_path)


def find_reusable_outcome(job: Job, new_manifest: Manifest) -> JobResult | None:
    """Return the outcome of the existing table if it is up to date, or None. The caller holds the table's lock.

    If the input was moved, the stored manifest gets its new path. Raises InputError if the file at the table's path
    must not be replaced without --overwrite, unless it is the unchanged input's own table: that gives a RefusedRerun.
    """
    old_manifest = _verify_table_ownership(job, new_manifest)
    if old_manifest is None:
        return None
    if not old_manifest.is_up_to_date(new_manifest):
        box_count = 0 if job.boxes is None else len(job.boxes)
        option_names = find_narrowing_options(job.table_path, old_manifest, new_manifest.settings, box_count)
        if not option_names:
            return None
        message = (
            f"{job.source}: {job.table_path} has frames or faces that {' and '.join(option_names)} would drop; "
            f"{OVERWRITE_ADVICE}"
        )
        is_input_unchanged = old_manifest.is_up_to_date(replace(new_manifest, settings=old_manifest.settings))
        if is_input_unchanged and old_manifest.outcome:
            return RefusedRerun(failure=message, table_outcome=old_manifest.outcome)
        raise InputError(message)
    if old_manifest.source != new_manifest.source:
        _write_manifest(job, replace(old_manifest, source=new_manifest.source))
    return old_manifest.outcome


def commit_outcome(job: Job, manifest: Manifest, outcome: JobResult, *, overwrite: bool) -> None:
    """Store `manifest` with `outcome`, and rename a successful job's partial file to its table path.

    The caller holds the table's lock. Without `overwrite`, raises InputError if an unrelated file is at that path.
    """
    if outcome.failure:
        if not os.path.lexists(job.table_path):  # an earlier table keeps its manifest
            _write_manifest(job, replace(manifest, outcome=outcome))
        return
    # The ownership is verified again, because a file may have appeared at the table path while the job ran.
    old_manifest = read_table_manifest(job) if overwrite else _verify_table_ownership(job, manifest)
    with job.partial_path.open("r+b") as file:
        os.fsync(file.fileno())
    job.table_path.parent.mkdir(parents=True, exist_ok=True)
    # The stored manifest describes both tables, so it stays valid if the process is killed before the rename.
    _write_manifest(
        job, replace(manifest, outcome=outcome, table_hash=compute_table_hash(job.partial_path)), old_manifest
    )
    job.partial_path.replace(job.table_path)


def _verify_table_ownership(job: Job, new_manifest: Manifest) -> Manifest | None:
    """Return the manifest of the job's existing table, or None if there is no file at its path.

    Raises InputError if facetrail did not write that file, or wrote it for an input whose path and content both
    differ from those in `new_manifest`.
    """
    if not os.path.lexists(job.table_path):
        return None
    old_manifest = read_table_manifest(job)
    if old_manifest is None:
        reason = "was not written by facetrail, was modified, or has a record too old to read"
        raise InputError(f"{job.source}: {job.table_path} exists and {reason}; {OVERWRITE_ADVICE}")
    has_same_content = (
        old_manifest.size_bytes == new_manifest.size_bytes and old_manifest.sample_hash == new_manifest.sample_hash
    )
    if old_manifest.source != new_manifest.source and not has_same_content:
        raise InputError(f"{job.source}: {job.table_path} is the table of {old_manifest.source}; {OVERWRITE_ADVICE}")
    return old_manifest


def _write_manifest(job: Job, manifest: Manifest, replaced_manifest: Manifest | None = None) -> None:
    """Atomically write the job's manifest file, which also holds `replaced_manifest` if there is one."""
    manifest_fields = asdict(manifest)
    if replaced_manifest:
        manifest_fields["replaces"] = asdict(replaced_manifest)
    write_atomic(job.get_state_path(".record"), json.dumps(manifest_fields, indent=1))
